import csv
from dataclasses import replace

import pytest

from pipelines.dicom.datasets import create_dataset
from pipelines.dicom.header import Anatomy, Contrast, read_header
from pipelines.dicom.series import group_by
from pipelines.identification.body_part_names import BodyPart, find_body_parts
from pipelines.identification.body_parts import SeriesHints, classify_image, classify_series
from tests.support.environment import get_public_data
from tests.support.images import create_series, save_images, to_enhanced_mr

HEAD, OTHER, UNKNOWN = BodyPart
T2_FLAIR = Contrast(9000, 110, 2500, None, None, "magnitude", frozenset(), ())
STIR, T1_FLAIR = replace(T2_FLAIR, inversion_ms=200, echo_ms=70), replace(T2_FLAIR, inversion_ms=850, echo_ms=20)


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ({HEAD}, "BRAIN|MRT Schädel|IRM cérébrale|RM encefalo|MR hjärna|Pään MK|головного мозга|頭部MRI|뇌 MRI"),
        ({HEAD}, "AAHead_Scout|RM de cráneo|MRI hersenen|brain, corticospinal tract"),
        ({OTHER}, "KNEE|LSPINE|MRT Knie re.|IRM genou|RM rodilla|RM ginocchio|MR knä|Polven MK|AAKnee_Scout|膝関節"),
        ({OTHER}, "MRT LWS|IRM rachis lombaire|RM columna|позвоночник|спинного мозга|요추 MRI|NEURO^C-SPINE"),
        ({OTHER}, "mpMRT Prostata|IRM mammaire|RM mamas|BREAST|MRT Oberbauch|IRM foie|RM addome|ABDOMENPELVIS"),
        ({OTHER}, "hip, femoral head|MRT Hüftkopf|IRM tête fémorale|head of pancreas|股骨头|8CTL456"),
        ({HEAD, OTHER}, "HEADNECK|MRI brain and whole spine|Kopf/Hals|IRM cérébrale et rachis"),
        (set(), "|MRI|hippocampus|T2 spinecho|distortion corrected|genu|mammillary|myelin map|olecranon|Body"),
    ],
    ids=range(8),
)
def test_find_body_parts_recognises_several_languages(expected, names):
    assert {name: set(find_body_parts(name)) for name in names.split("|")} == dict.fromkeys(names.split("|"), expected)


@pytest.mark.parametrize(
    ("name", "anatomy", "contrast", "field_of_view_mm", "expected"),
    [
        ("t2_tse_sag", Anatomy("LSPINE"), None, 280, OTHER),
        ("t2_tirm_sag", Anatomy("CSPINE"), STIR, 240, OTHER),
        ("Sag T1 FLAIR", Anatomy("", "MRI spine"), T1_FLAIR, 240, OTHER),
        ("t2 sag lws", Anatomy("BRAIN", "Kopf und LWS"), None, 280, OTHER),
        ("pd_tse_fs", Anatomy(coil="TxRx_Knee_15"), None, 180, OTHER),
        ("t2_tse_tra", Anatomy(is_feet_first=True), None, 200, OTHER),
        ("t2_tse_tra", Anatomy(), None, 140, OTHER),
        ("t1_vibe", Anatomy(), None, 380, OTHER),
        ("localizer", Anatomy(), None, 400, UNKNOWN),
        ("t2_tse_tra", Anatomy(coil="Body"), None, 230, UNKNOWN),
        ("t2_tse_tra", Anatomy("CSPINE", "brain and spine"), None, 230, UNKNOWN),
        ("t2_tse_tra", Anatomy("HEAD", "MRI c-spine"), None, 230, UNKNOWN),
        ("t2_tse_tra", Anatomy("KNEE", "MRI brain"), None, 230, HEAD),
        ("t2_tse_tra", Anatomy("HEADNECK"), None, 230, HEAD),
        ("t2_tse_tra", Anatomy(coil="Head_32"), None, 230, HEAD),
        ("t1_mprage", Anatomy("ABDOMEN"), None, 250, HEAD),
        ("ax 3", Anatomy("LSPINE", "MRI lumbar spine", "Spine_32"), T2_FLAIR, 230, HEAD),
        ("FLAIR", Anatomy("LSPINE", "MRI lumbar spine"), None, None, HEAD),
        ("FLAIR", Anatomy(coil="Knee"), T2_FLAIR, 150, HEAD),  # an infant
    ],
)
def test_classify_series_combines_all_attributes(name, anatomy, contrast, field_of_view_mm, expected):
    assert classify_series(SeriesHints(name, anatomy, contrast, field_of_view_mm)) is expected


def test_anatomy_is_read_from_functional_groups(tmp_path):
    file = to_enhanced_mr(create_series(BodyPartExamined="", PatientPosition="FFS", StudyDescription="MRI"))
    macros = {
        "FrameAnatomySequence": [create_dataset({"AnatomicRegionSequence": [create_dataset({"CodeMeaning": "Knee"})]})],
        "MRReceiveCoilSequence": [create_dataset({"ReceiveCoilName": "Flex"})],
    }
    file.SharedFunctionalGroupsSequence = [create_dataset(macros)]
    (path,) = save_images([file], tmp_path).iterdir()
    assert read_header(path).anatomy == Anatomy("Knee", "MRI, ", "Flex", is_feet_first=True)
    assert classify_image(read_header(path)) is OTHER


def test_find_body_parts_never_excludes_public_glioma_sequences():
    with get_public_data("series_names.tsv").open(newline="") as file:
        studies = group_by(csv.DictReader(file, delimiter="\t"), lambda row: row["study"])
    names = {row["description"] for rows in studies for row in rows if row["label"] != "other"}
    assert len(names) > 100
    assert [name for name in names if find_body_parts(name) == {OTHER}] == []
