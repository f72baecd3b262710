"""The kinds of DICOM object that a destination can request."""

from enum import StrEnum
from pathlib import Path


class OutputKind(StrEnum):
    """A kind of DICOM output. The members are in sending order, because the SR references the SEG."""

    SEG = "seg"
    SR = "sr"
    SUMMARY = "summary"
    CONTOURS = "contours"
    PDF = "pdf"
    RTSTRUCT = "rtstruct"

    @property
    def depends_on_assessment(self) -> bool:
        """Whether the object is rebuilt when the assessment changes. The other kinds depend only on the result."""
        return self in (OutputKind.SR, OutputKind.SUMMARY, OutputKind.PDF)

    def list_files(self, directory: Path) -> list[Path]:
        """Return the sorted files of this kind in `directory`."""
        return sorted(directory.glob(f"{self}*.dcm"))


DEFAULT_OUTPUT_KINDS = (OutputKind.SEG, OutputKind.SR, OutputKind.SUMMARY, OutputKind.CONTOURS)
