import numpy as np
import pytest

from pipelines.imaging.nifti import read_nifti
from pipelines.imaging.resampling import resample, resample_averaged
from pipelines.preprocessing.registration import FixedImage, register_image
from pipelines.quality.enhancement import Enhancement, match_slices, measure_enhancement
from pipelines.quality.policy import QualityError, enforce_findings
from tests.support.environment import get_public_data


def read_t1_pair(directory):
    images = [read_nifti(directory / f"{name}.nii.gz") for name in ("t1", "t1c")]
    return [image.with_array(image.array.astype("float32")) for image in images]


def classify_contrast(t1, t1c, order_is_guess, acquisition_grids=()):
    brain_mask = t1c.with_array((t1.array != 0) & (t1c.array != 0))
    enhancement = measure_enhancement(match_slices(t1, t1c, acquisition_grids), brain_mask)
    severity = next((finding.severity for finding in enhancement.check_contrast(order_is_guess=order_is_guess)), None)
    return {"error": "swapped" if enhancement.is_reversed else "held", "review": "warned", None: "passed"}[severity]


@pytest.mark.parametrize(
    ("t1_only_fraction", "severities"), [(0.024, ["error"]), (0.016, ["error"]), (0.01, ["review"]), (0.001, [])]
)
def test_contrast_check_holds_reversed_pair_regardless_of_headers(t1_only_fraction, severities):
    enhancement = Enhancement(t1c_only_fraction=0.01, t1_only_fraction=t1_only_fraction, shared_fraction=0)
    assert [finding.severity for finding in enhancement.check_contrast(order_is_guess=False)] == severities


@pytest.mark.slow
def test_contrast_check_passes_public_pairs_only_in_correct_order():
    correct_order, swapped, both_with_contrast = [], [], []
    for path in sorted(get_public_data("glioma").glob("*/t1.nii.gz")):
        t1, t1c = read_t1_pair(path.parent)
        thick = resample(
            resample_averaged(t1c, t1c.grid.with_spacing(t1c.grid.spacing_mm * [5, 1, 1]), step_mm=1), t1c.grid
        )
        correct_order.append(classify_contrast(t1, t1c, order_is_guess=False))
        swapped.append(classify_contrast(t1c, t1, order_is_guess=False))
        both_with_contrast.append(classify_contrast(thick, t1c, order_is_guess=True))
    assert set(correct_order) <= {"passed", "warned"}
    assert correct_order.count("passed") >= 0.9 * len(correct_order)
    assert "passed" not in swapped
    assert swapped.count("swapped") >= 0.95 * len(swapped)
    assert both_with_contrast.count("held") >= 0.95 * len(correct_order)


@pytest.mark.slow
def test_contrast_check_holds_two_real_unenhanced_scans():
    first, brain, second = (
        read_nifti(get_public_data("heads") / f"{name}.nii.gz")
        for name in ("visit1/t1", "visit1/brain_on_flair", "visit2/t1")
    )
    brain = resample(brain, first.grid.with_spacing(1.0))
    brain = brain.with_array(brain.array > 0.5)
    second = resample(second, brain.grid, register_image(FixedImage.from_image(first, brain), second).matrix)
    first, thick = resample(first, brain.grid), brain.grid.with_spacing(np.array([6, 1, 1]))
    in_thick_slices = resample(resample_averaged(first, thick, step_mm=1), brain.grid)
    for t1, grid in ((first, brain.grid), (in_thick_slices, thick)):
        enhancement = measure_enhancement(match_slices(t1, second, [grid, brain.grid]), brain)
        with pytest.raises(QualityError, match="no contrast was given"):
            enforce_findings(enhancement.check_contrast(order_is_guess=False))


@pytest.mark.slow
@pytest.mark.parametrize("spacings_mm", [((6, 1, 1), (1, 1, 1)), ((1, 1, 1), (6, 1, 1)), ((1, 1, 5), (6, 1, 1))])
def test_contrast_check_does_not_mistake_slice_thickness_for_contrast(spacings_mm):
    """The case has little enhancement."""
    t1, t1c = (read_nifti(get_public_data("glioma") / "BraTS2021_01485" / f"{name}.nii.gz") for name in ("t1", "t1c"))
    grids = [t1.grid.with_spacing(np.array(spacing_mm)) for spacing_mm in spacings_mm]

    def simulate_slices(image, grid):
        return image.with_array(
            resample(resample_averaged(image, grid, step_mm=1), image.grid).array * (image.array != 0)
        )

    assert classify_contrast(*map(simulate_slices, (t1, t1c), grids, strict=True), False, grids) == "passed"
    for image in (t1, t1c):
        assert classify_contrast(*map(simulate_slices, (image, image), grids, strict=True), False, grids) == "held"
