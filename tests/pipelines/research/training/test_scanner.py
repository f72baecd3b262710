import numpy as np
import pytest
import torch

from pipelines.imaging.resampling import resample, resample_averaged
from pipelines.research.training.scanner import build_slicing_matrix, simulate_exam
from tests.support.cases import create_volume
from tests.support.patches import create_patch

CPU = torch.device("cpu")


def test_slicing_matches_pipeline_resampling():
    image = create_volume(np.random.default_rng(0).normal(size=(45, 2, 3)).astype(np.float32))
    thick = resample_averaged(image, image.grid.with_spacing(np.array([5.0, 1, 1])), step_mm=1)
    matrix = build_slicing_matrix(45, spacing_mm=5, thickness_mm=5, first_mm=2, device=CPU).numpy()
    expected = resample(thick, image.grid).array
    assert np.tensordot(matrix, image.array, 1)[2:-2] == pytest.approx(expected[2:-2], abs=1e-5)


def test_slicing_ignores_voxels_in_slice_gaps():
    matrix = build_slicing_matrix(40, spacing_mm=7, thickness_mm=5, first_mm=2, device=CPU).numpy()
    assert np.flatnonzero(matrix.sum(axis=0) == 0)[:4].tolist() == [5, 6, 12, 13]
    assert matrix.sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize("has_blood", [False, True])
def test_simulated_exam_keeps_minimal_channels_and_t1_with_blood(has_blood):
    patch = create_patch(np.zeros((8, 8, 8), np.uint8))
    patch.has_blood = has_blood
    combinations = {tuple(simulate_exam(patch, is_coarse=True).flatten(1).any(1).tolist()) for _ in range(120)}
    t1_values = {True} if has_blood else {True, False}
    assert combinations == {(t1, True, t2, flair) for t1 in t1_values for t2, flair in ((1, 1), (1, 0), (0, 1))}
