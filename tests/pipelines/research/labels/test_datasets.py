import numpy as np
import pytest

from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import write_nifti
from pipelines.research.labels.datasets import find_cases, get_dataset_directory, write_dataset_json
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS
from tests.support.cases import create_volume, write_case, write_cases


def test_find_cases_parses_brats_names(tmp_path):
    for case in ("BraTS-GLI-00005-100", "BraTS-GLI-00005-101"):
        suffixes = {"t1": "t1n", "t1c": "t1c", "t2": "t2w", "flair": "t2f", "seg": "seg"}
        write_case(tmp_path / case, 0, names={role: f"{case}-{suffix}" for role, suffix in suffixes.items()})
    assert [(case.patient, len(case.images)) for case in find_cases(tmp_path)] == [("BraTS-GLI-00005", 4)] * 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("c0\ttest", 'the split "test"'),
        ("c0\ttraining\nc0\tvalidation", "twice"),
        ("", "lists no case"),
        ("c9\ttraining", "has no labels"),
        ("c0\ttraining\tx\nc1\tvalidation\tx", "in training and in validation"),
    ],
)
def test_find_cases_rejects_invalid_case_table(tmp_path, rows, message):
    (write_cases(tmp_path, 2) / "cases.tsv").write_text(f"case\tsplit\tpatient\n{rows}")
    with pytest.raises(UnusableInputError, match=message):
        find_cases(tmp_path)


@pytest.mark.parametrize("name", ["cases.csv", "c0/t1ce.nii.gz", "c0/registered_t1c.nii"])
def test_find_cases_rejects_duplicate_files(tmp_path, name):
    (write_cases(tmp_path, 1) / name).touch()
    with pytest.raises(UnusableInputError, match="are both") as error:
        find_cases(tmp_path)
    assert name in str(error.value)


def test_find_cases_rejects_duplicate_channels(tmp_path):
    write_dataset_json(tmp_path, SEQUENCES[:1] * 2, TUMOUR_LABELS, 1)
    for name in ("labelsTr/a", "imagesTr/a_0000", "imagesTr/a_0001"):
        write_nifti(create_volume(np.ones((2, 2, 2), np.uint8)), tmp_path / f"{name}.nii.gz")
    with pytest.raises(UnusableInputError, match="are both t1 of a"):
        find_cases(tmp_path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("labelsTr/a.nii.gz", "."),
        ("a/seg.nii.gz", "."),
        ("a/a_seg.nii.gz", "."),
        ("BraTS-GLI-1/BraTS-GLI-1-seg.nii.gz", "."),
        ("brats/BraTS-GLI-1-seg.nii.gz", "brats"),
        ("a.nii.gz", "."),
    ],
)
def test_dataset_directory_is_inherited_only_by_case_directories(tmp_path, name, expected):
    assert get_dataset_directory(tmp_path / name) == tmp_path / expected
