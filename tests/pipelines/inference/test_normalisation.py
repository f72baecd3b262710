import numpy as np
import pytest
from scipy import ndimage

from pipelines.inference.normalisation import normalise_by_median, normalise_by_z_score


@pytest.fixture
def t1c(head):
    return head.signal[1, ::2, ::2, ::2], head.brain[::2, ::2, ::2], head.labels[::2, ::2, ::2] == 2


def test_median_scale_does_not_depend_on_units_or_slice_thickness(t1c):
    image, brain_mask, _ = t1c
    normalised = normalise_by_median(image, brain_mask)
    assert np.median(normalised[brain_mask]) == pytest.approx(0, abs=0.01)
    assert not normalised[~brain_mask].any()
    np.testing.assert_allclose(normalise_by_median(image * 1e-3, brain_mask), normalised, atol=1e-5)
    thick = ndimage.uniform_filter1d(image, 3, axis=0)
    scales = [
        np.median(array[brain_mask] / (normalise_by_median(array, brain_mask)[brain_mask] + 1))
        for array in (image, thick)
    ]
    assert scales[1] == pytest.approx(scales[0], rel=0.03)
    assert thick[brain_mask].std() < 0.85 * image[brain_mask].std()


def test_median_normalisation_keeps_contrast_of_z_scores(t1c):
    image, brain_mask, ce_mask = t1c
    expected = normalise_by_median(image, brain_mask)[ce_mask].mean()
    actual = normalise_by_median(normalise_by_z_score(image, brain_mask), brain_mask)[ce_mask].mean()
    # The darkest brain voxels replace the lost zero level, which raises the contrast by 36 %.
    assert actual == pytest.approx(1.36 * expected, rel=0.03)


def test_median_normalisation_ignores_background_noise():
    image = np.where(np.arange(1000) < 300, 500, 10).astype(np.float32).reshape(10, 10, 10)
    assert normalise_by_median(image, None).max() == 0


def test_median_normalisation_keeps_missing_sequence_zero():
    assert not normalise_by_median(np.zeros((4, 4, 4), np.float32), np.ones((4, 4, 4), bool)).any()
