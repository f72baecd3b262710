"""The coded concepts that several DICOM outputs share, and the private coding scheme."""

from pydicom import Dataset
from pydicom.sr.coding import Code

from pipelines.dicom.datasets import create_dataset
from pipelines.provenance import SOFTWARE
from pipelines.vocabulary import Label

COMMENT = Code("121106", "DCM", "Comment")
SEGMENT_CATEGORY = Code("49755003", "SCT", "Morphologically Abnormal Structure")
BRAIN = Code("12738006", "SCT", "Brain")
PRIVATE_SCHEME = "99GLIONODE"
SEGMENT_TYPES = {
    Label.CE: (Code("C113842", "NCIt", "Enhancing Lesion"), "Contrast-enhancing tumour, without necrosis or cavity."),
    # No code covers tumour and oedema together.
    Label.NE: (Code("C81175", "NCIt", "Non-Enhancing Lesion"), "Non-enhancing T2/FLAIR abnormality, oedema included."),
    Label.CORE: (Code("6574001", "SCT", "Necrosis"), "Non-enhancing tumour core: necrosis and cysts."),
    # No standard code exists for a resection cavity.
    Label.CAVITY: (Code("RC", PRIVATE_SCHEME, "Resection cavity"), "Resection cavity. It is not tumour."),
}


def declare_private_codes(output: Dataset) -> None:
    """Declare PRIVATE_SCHEME in the CodingSchemeIdentificationSequence of `output`."""
    scheme = {"CodingSchemeDesignator": PRIVATE_SCHEME, "CodingSchemeName": f"{SOFTWARE} codes"}
    output.CodingSchemeIdentificationSequence = [create_dataset(scheme)]
