"""DICOM objects which state that an exam has no valid result."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from highdicom import sr
from PIL import Image
from pydicom import Dataset
from pydicom.sr.coding import Code

from node.outputs.captures import SUMMARY_SERIES_NUMBER, build_captures, build_pdf
from node.outputs.codes import COMMENT, PRIVATE_SCHEME
from node.outputs.source import create_evidence, format_description, format_patient, renew_uids
from node.outputs.sr import build_sr_document
from node.settings.output_kinds import OutputKind
from pipelines.plotting.figures import render_figure
from pipelines.plotting.page import draw_notice
from pipelines.provenance import INTENDED_USE, SOFTWARE
from pipelines.quality.findings import FindingCode, QualityFinding


@dataclass(frozen=True)
class Notice:
    """A statement that an exam has no result, or that its result is withdrawn, because of `finding`."""

    header: Dataset
    """An object that supplies the notice's patient and study attributes."""
    finding: QualityFinding
    is_retraction: bool
    edition: str

    @property
    def title(self) -> str:
        if self.finding.code is FindingCode.RESULT_REJECTED:
            return f"{SOFTWARE} RESULT REJECTED"
        return f"{SOFTWARE} {'RESULT WITHDRAWN' if self.is_retraction else 'NO RESULT'}"

    @property
    def lines(self) -> list[str]:
        if self.is_retraction:
            instruction = "Do not use the segmentation, volumes or suggestions that were sent for this study."
            return ["The result for this exam is withdrawn.", self.finding.message, instruction]
        instruction = "Tumour was not measured, which does not mean that there is none."
        return ["There is no result for this exam.", self.finding.message, instruction]

    def build_object(self, kind: OutputKind, predecessors: Sequence[Dataset]) -> Dataset:
        """Return the notice as an object of `kind`.

        `predecessors` are the objects of `kind` that were sent. A SEG or RTSTRUCT notice requires at least one.
        """
        if kind is OutputKind.SR:
            return self._build_sr(predecessors)
        if kind is OutputKind.PDF:
            return build_pdf(self.header, self._render_page("pdf"), self.title, self.edition)
        if kind in (OutputKind.SEG, OutputKind.RTSTRUCT):
            return self._mark_withdrawn(predecessors[-1])
        image = Image.open(io.BytesIO(self._render_page("png")))
        return next(build_captures(self.header, [image], SUMMARY_SERIES_NUMBER, self.title, self.edition, predecessors))

    def _render_page(self, file_format: str) -> bytes:
        return render_figure(lambda: draw_notice(format_patient(self.header), self.edition, self.lines), file_format)

    def _build_sr(self, predecessors: Sequence[Dataset]) -> Dataset:
        texts = [(COMMENT, line) for line in (*self.lines, INTENDED_USE)]
        texts.append((Code("FINDING", PRIVATE_SCHEME, "Quality finding"), self.finding.code.value))
        root = sr.ContainerContentItem(Code("NOTICE", PRIVATE_SCHEME, "Notice: no valid result"))
        root.ContentSequence = sr.ContentSequence(
            [sr.TextContentItem(name, text, sr.RelationshipTypeValues.CONTAINS) for name, text in texts]
        )
        header = self.header
        evidence = create_evidence(header, header.SeriesInstanceUID, header.SOPClassUID, header.SOPInstanceUID)
        return build_sr_document(header, root, [evidence], predecessors, self.title, self.edition)

    def _mark_withdrawn(self, dataset: Dataset) -> Dataset:
        """Relabel `dataset` under new UIDs. Its mask is kept, because an empty one would mean "no tumour"."""
        renew_uids(dataset)
        dataset.SeriesDescription = format_description(self.title, self.edition)
        if dataset.Modality == "SEG":
            dataset.ImageComments = " ".join(self.lines)
        else:
            dataset.StructureSetLabel, dataset.StructureSetDescription = "WITHDRAWN", " ".join(self.lines)[:1024]
        return dataset
