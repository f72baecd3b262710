"""Names of the files in a result directory."""

from node.settings.output_kinds import OutputKind

SUMMARY_FILE = "result.json"
LABELS_FILE = "labels.nii.gz"
OVERVIEW_FILE = "overview.png"
DICOM_FILES = {OutputKind.SEG: "seg.dcm", OutputKind.SR: "sr.dcm"}
RESULT_FILES = (*DICOM_FILES.values(), LABELS_FILE, OVERVIEW_FILE, SUMMARY_FILE)
# Only a node writes these files.
BRAIN_MASK_FILE = "aligned-brain.nii.gz"
ALIGNED_LABELS_FILE = "aligned-labels.nii.gz"


def get_aligned_filename(role: str) -> str:
    """Return the filename of the aligned image for `role`."""
    return f"aligned-{role}.nii.gz"
