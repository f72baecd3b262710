import json

import numpy as np
import pytest

from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import read_nifti, write_nifti
from pipelines.imaging.volume import AXIAL_LPS
from pipelines.research.cases import Dataset
from pipelines.research.labels.conversion import convert_file, create_file_provider
from pipelines.research.labels.datasets import find_cases, write_dataset_json
from pipelines.research.labels.two_label import estimate_whole_tumour
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS
from tests.support.cases import create_volume, write_case, write_cases
from tests.support.environment import invoke_cli

CORE, OEDEMA, ENHANCING = 1, 2, 4


@pytest.fixture
def brats():
    return np.zeros((20, 22, 24), np.uint8)


@pytest.fixture
def convert_labels(tmp_path):
    def convert_array(array, whole_tumour=None, spacing_mm=1, name="seg.nii.gz", mask_spacing_mm=None):
        write_nifti(create_volume(array, spacing_mm), tmp_path / name)
        mask = create_volume(
            np.ones_like(array) if whole_tumour is None else whole_tumour, mask_spacing_mm or spacing_mm
        )
        write_nifti(mask.reorient(-AXIAL_LPS[:, ::-1]), tmp_path / "whole.nii.gz")
        provider = create_file_provider(tmp_path / "whole.nii.gz")
        convert_file(tmp_path / name, provider, None, tmp_path / "out.nii.gz", print)
        return read_nifti(tmp_path / "out.nii.gz").array

    return convert_array


def test_conversion_relabels_core_as_ne_only_inside_whole_tumour(brats, convert_labels):
    whole_tumour = np.zeros_like(brats)
    brats[:8, :8, :8], whole_tumour[:4], whole_tumour[4:6], brats[10, 10, 10] = CORE, 1, 2, OEDEMA
    converted = convert_labels(brats, whole_tumour)
    assert (converted[:6, :8, :8].min(), converted[6:8].max(), converted[10, 10, 10], converted.dtype) == (
        1,
        0,
        1,
        np.uint8,
    )


def test_conversion_removes_enclosed_core_and_keeps_enclosed_oedema(brats, convert_labels):
    brats[2:12, 2:12, 2:12], brats[3:11, 3:11, 3:11], brats[5, 5, 5] = ENHANCING, CORE, OEDEMA
    converted = convert_labels(brats)
    assert (np.array_equal(converted == 2, brats == ENHANCING), np.argwhere(converted == 1).tolist()) == (
        True,
        [[5, 5, 5]],
    )
    brats[2, 6, 6] = 0  # a hole in the shell
    assert np.count_nonzero(convert_labels(brats) == 1) == 8**3


@pytest.mark.parametrize(
    ("voxel_count", "spacing_mm", "expected"),
    [(50, 1, 0), (51, 1, 51), (6, 2, 0), (7, 2, 7), (400, 0.5, 0), (401, 0.5, 401)],
)
def test_conversion_measures_clusters_in_cubic_millimetres(brats, convert_labels, voxel_count, spacing_mm, expected):
    brats.ravel()[:voxel_count] = CORE
    assert np.count_nonzero(convert_labels(brats, spacing_mm=spacing_mm)) == expected


def test_conversion_connects_clusters_through_faces_and_oedema(brats, convert_labels):
    brats[:2, :3, :5] = brats[2:4, 3:6, :5] = brats[10:12, :3, :5] = CORE
    brats[12:14, :3, :5] = OEDEMA
    converted = convert_labels(brats)
    assert (converted[:5].sum(), converted[10:].sum()) == (0, 60)


@pytest.mark.parametrize(
    ("values", "name", "expected"),
    [
        ([2, 4], "seg.nii.gz", [1, 2]),
        ([2, 3], "seg.nii.gz", [1, 2]),
        ([3, 4], "seg.nii.gz", [2, 0]),
        ([2, 4], "BraTS-GLI-00005-100-seg.nii.gz", [1, 0]),
    ],
)
def test_conversion_preserves_ce_in_every_brats_scheme(brats, convert_labels, values, name, expected):
    brats[0, 0, :2] = values
    assert convert_labels(brats, name=name)[0, 0, :2].tolist() == expected


def test_conversion_rejects_grid_mismatch_and_ambiguous_labels(brats, convert_labels):
    with pytest.raises(UnusableInputError, match="different grids"):
        convert_labels(brats, mask_spacing_mm=1.1)
    with pytest.raises(UnusableInputError, match="holds label 7"):
        convert_labels(brats + 7)
    with pytest.raises(UnusableInputError, match="brats2021 or brats2024"):
        convert_labels(np.full((182, 218, 182), 4, np.uint8))


def test_whole_tumour_estimate_excludes_core_surrounded_by_ce():
    labels = np.zeros((30, 30, 30), np.uint8)
    labels[2:14, 2:14, 2:14], labels[4:12, 4:12, 4:14], labels[20:26, 20:26, 20:26] = 2, 3, 3
    estimate = estimate_whole_tumour(labels, {})
    assert (estimate[8, 8, 8], estimate[22, 22, 22]) == (False, True)


@pytest.mark.slow
def test_convert_with_model_writes_trainable_dataset(tmp_path):
    result = invoke_cli(
        "labels", "convert", write_cases(tmp_path / "in", 2), "--model", "compact", "--out", tmp_path / "out", "--json"
    )
    excluded_ml = {row["case"]: row["left_out_ml"] for row in json.loads(result.stdout)}
    assert excluded_ml == pytest.approx({"c0": 0.113, "c1": 0.113}, abs=0.005)  # the necrosis, with a radius of 3 mm
    dataset = Dataset.from_directory(tmp_path / "out")
    assert np.unique(dataset.read_case(dataset.validation_cases[0]).labels.array).tolist() == [0, 1, 2]
    assert len(dataset.training_cases) == 1


def test_convert_copies_case_table_with_column_aliases(tmp_path):
    (write_cases(tmp_path / "in", 2) / "cases.tsv").unlink()
    (tmp_path / "in" / "Cases.CSV").write_text("Case ID,Subset,Patient ID\nc0,training,x\nc1,validation,y")
    invoke_cli("labels", "convert", tmp_path / "in", "--whole-tumour", tmp_path / "in", "--out", tmp_path / "out")
    assert [(case.patient, case.is_held_out) for case in find_cases(tmp_path / "out")] == [("x", False), ("y", True)]


def test_convert_warns_of_ambiguous_file_without_dataset_json(brats, tmp_path):
    brats[:10, :10, :10], brats[10:] = 2, 1
    write_nifti(create_volume(brats), path := tmp_path / "a" / "seg.nii.gz")
    command = "labels", "convert", path, "--whole-tumour", path, "--out", tmp_path / "new" / "out.nii", "--json"
    result = invoke_cli(*command)
    assert (json.loads(result.stdout)["ce_ml"], "--labels" in result.stderr) == (0, True)
    write_dataset_json(tmp_path, SEQUENCES, TUMOUR_LABELS, 1)
    result = invoke_cli(*command)
    assert (json.loads(result.stdout)["ce_ml"], "--labels" in result.stderr) == (1, False)


def test_convert_protects_inputs_and_archives_previous_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = write_case(tmp_path / "a", 0) / "seg.nii.gz"
    write_nifti(read_nifti(labels), tmp_path / "masks" / "a.nii.gz")
    for options in ("--model compact --out a/t1c.nii.gz", "--whole-tumour masks --out masks/a.nii.gz"):
        assert invoke_cli("labels", "convert", labels, *options.split()).exit_code == 2
    (tmp_path / "out.nii").write_text("earlier")
    assert invoke_cli("labels", "convert", labels, "--whole-tumour", "masks", "--out", "out.nii").exit_code == 0
    assert [path.read_text() for path in tmp_path.glob("before-*/out.nii")] == ["earlier"]
