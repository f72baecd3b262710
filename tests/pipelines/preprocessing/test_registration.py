import numpy as np
import pytest

from benchmarks.registration import run_trial, simulate_scan
from pipelines.imaging.nifti import read_nifti
from pipelines.imaging.resampling import coarsen_volume
from pipelines.preprocessing.registration import FixedImage, assess_alignment, register_image
from tests.support.environment import get_public_data


@pytest.fixture(scope="module")
def registered_pair():
    flair, brain, t1 = (
        read_nifti(get_public_data("heads") / "visit1" / f"{name}.nii.gz") for name in ("flair", "brain_on_flair", "t1")
    )
    fixed = FixedImage.from_image(flair, brain.with_array(brain.array > 0))
    return fixed, t1, register_image(fixed, t1).matrix


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_register_image_recovers_known_transform_of_real_head(registered_pair, seed):
    error_mm, passed, _ = run_trial(*registered_pair, seed)
    assert error_mm < 0.7
    assert passed


@pytest.mark.slow
def test_register_image_is_deterministic(registered_pair):
    scan, _ = simulate_scan(*registered_pair, np.random.default_rng(0))
    np.testing.assert_array_equal(*(register_image(registered_pair[0], scan).matrix for _ in range(2)))


@pytest.mark.slow
def test_alignment_distinguishes_match_from_shift_and_other_patient(registered_pair):
    fixed, t1, matrix = registered_pair
    shifted_matrix = matrix.copy()
    shifted_matrix[1, 3] += 7
    other_patient = read_nifti(min(get_public_data("glioma").glob("*/t1.nii.gz")))
    assert assess_alignment(fixed, t1, shifted_matrix).is_misaligned
    assert register_image(fixed, other_patient).is_ambiguous
    assert assess_alignment(fixed, t1, matrix).is_certain


@pytest.mark.slow
def test_assess_alignment_accepts_coregistered_public_cases():
    for path in get_public_data("glioma").glob("*/t1c.nii.gz"):
        t1c = read_nifti(path)
        # The score is computed at 2 mm, so coarsening first does not change it.
        fixed = FixedImage.from_image(coarsen_volume(t1c, 2), t1c.with_array(t1c.array != 0))
        for name in ("t2.nii.gz", "flair.nii.gz"):
            assert not assess_alignment(fixed, read_nifti(path.with_name(name))).is_misaligned
