"""Intensity normalisation. This module imports no network library."""

import numpy as np

from pipelines.imaging.volume import Array

MEDIAN_SCHEME = "MedianNormalization"
"""The name of `normalise_by_median` in a plans.json. nnU-Net itself has no such scheme."""


def normalise_by_z_score(image: Array, mask: Array | None) -> Array:
    """Return the z-scores of `image` within `mask`, and 0 outside it. None selects the whole image."""
    values = image if mask is None else image[mask]
    scores = (image - values.mean()) / max(values.std(), 1e-8)
    return np.asarray(scores if mask is None else scores * mask)


def normalise_by_median(image: Array, mask: Array | None) -> Array:
    """Return `image / median - 1`, and 0 outside `mask`. An image without signal gives 0 everywhere.

    Thick slices lower the brain's standard deviation by about a fifth, which inflates z-scores, and keep its median.
    """
    values = image.ravel() if mask is None else image[mask]
    # Magnitude images start at 0. For others, such as z-scores, the darkest voxels define the zero level.
    zero_level = min(float(np.quantile(values, 0.001)), 0) if values.min() < 0 else 0
    values = values - zero_level
    tissue_values = values[values > values.mean() / 4]  # excludes air, in an image with a skull
    if not tissue_values.size:
        return np.zeros_like(image)
    normalised = (image - zero_level) / np.median(tissue_values) - 1
    return np.asarray(normalised if mask is None else normalised * mask)
