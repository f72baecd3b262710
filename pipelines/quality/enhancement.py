"""The check, on the pixels, that the T1Gd has contrast and the T1 has none.

Gadolinium enhances veins, sinuses and choroid plexus in every brain, with or without a tumour.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from scipy import ndimage

from pipelines.imaging.resampling import coarsen_volume, resample, resample_averaged
from pipelines.imaging.volume import Array, Grid, Volume
from pipelines.quality.findings import FindingCode, QualityFinding, Severity

# Intensities are in units of the range between the brain's 15th and 85th percentiles.
_MIN_INTENSITY, _MIN_GAIN = 1.1, 1.0
_MIN_ENHANCING_FRACTION = 0.0015
# The highest ratio in 46 public pairs that are in the correct order is 1.35.
_REVERSED_RATIO = 1.5
_MIN_THICKNESS_MM, _MIN_THICKNESS_RATIO = 2, 1.3
_REMEDY = "Send a T1 from before the injection and a T1 from after it."


@dataclass(frozen=True)
class Enhancement:
    """The fractions of the brain's voxels that are bright in the T1Gd only, in the T1 only, and in both."""

    t1c_only_fraction: float
    t1_only_fraction: float
    shared_fraction: float
    min_fraction: float = _MIN_ENHANCING_FRACTION
    """The smallest fraction that indicates contrast."""

    @property
    def is_reversed(self) -> bool:
        """Whether the T1 enhances clearly more than the T1Gd."""
        fraction = self.t1_only_fraction
        return fraction >= self.min_fraction and fraction > _REVERSED_RATIO * self.t1c_only_fraction

    @property
    def is_confirmed(self) -> bool:
        """Whether only the T1Gd has contrast."""
        fraction = self.t1c_only_fraction
        return fraction >= self.min_fraction and fraction > max(2 * self.t1_only_fraction, self.shared_fraction)

    def check_contrast(self, *, order_is_guess: bool) -> Iterator[QualityFinding]:
        """Yield a finding unless only the T1Gd has contrast.

        `order_is_guess` means that the headers do not identify the T1Gd, so an inconclusive result is an error.
        """
        severity = Severity.ERROR
        if max(self.t1c_only_fraction, self.t1_only_fraction) < self.min_fraction:
            message = (
                "The T1Gd shows no more enhancement than the T1: no contrast was given, or both come from the same "
                f"side of the injection. {_REMEDY}"
            )
        elif self.is_reversed:
            message = f"Vessels enhance more in the T1 than in the T1Gd, so the two seem to be swapped. {_REMEDY}"
        elif self.is_confirmed:
            return
        elif order_is_guess:
            message = f"Neither the headers nor the pixels show clearly that only the T1Gd has contrast. {_REMEDY}"
        else:
            severity = Severity.REVIEW
            message = "The pixels do not clearly confirm that only the T1Gd has contrast. Check both series."
        yield QualityFinding(FindingCode.CONTRAST_UNCONFIRMED, severity, message)


@dataclass(frozen=True, eq=False)
class T1Pair:
    """A T1 and a T1Gd on one grid, at the same resolution."""

    t1: Volume
    t1c: Volume
    averaged_count: int = 0
    """How many of the two images were averaged over the other's slices."""


def match_slices(t1: Volume, t1c: Volume, acquisition_grids: Sequence[Grid]) -> T1Pair:
    """Average each of the aligned `t1` and `t1c` over the other's slices, if `acquisition_grids` show those thicker.

    Thick slices dim small bright structures, which resembles a lack of contrast.
    """
    images, averaged_count = [t1, t1c], 0
    for index, (grid, other) in enumerate(permutations(acquisition_grids, 2)):
        if _is_thicker(other, grid):
            slabs = resample_averaged(images[index], other.with_spacing(other.spacing_mm.clip(1)), step_mm=1)
            images[index], averaged_count = resample(slabs, t1c.grid), averaged_count + 1
    return T1Pair(images[0], images[1], averaged_count)


def measure_enhancement(pair: T1Pair, brain: Volume) -> Enhancement:
    """Compare the images of `pair` inside the mask `brain`, which is on their grid."""
    # Averaging hides about half of the vessels, and more of the random differences between two scans.
    images, min_fraction = (pair.t1, pair.t1c), _MIN_ENHANCING_FRACTION / 2**pair.averaged_count
    mask = coarsen_volume(brain.with_array(brain.array.astype(np.float32)), 2).array > 0.99
    t1, t1c = (_standardise_image(coarsen_volume(image, 2).array, mask) for image in images)
    return Enhancement(
        t1c_only_fraction=float(np.mean((t1c > _MIN_INTENSITY) & (t1c - t1 > _MIN_GAIN))),
        t1_only_fraction=float(np.mean((t1 > _MIN_INTENSITY) & (t1 - t1c > _MIN_GAIN))),
        shared_fraction=float(np.mean(np.minimum(t1, t1c) > _MIN_INTENSITY)),
        min_fraction=min_fraction,
    )


def _is_thicker(grid: Grid, other: Grid) -> bool:
    """Return whether the slices of `grid` are thick, and clearly thicker than the voxels of `other` along that axis."""
    slice_axis = grid.spacing_mm.argmax()
    other_mm = float(np.linalg.norm(grid.directions[:, slice_axis] @ other.affine[:3, :3]))
    return bool(grid.spacing_mm[slice_axis] >= max(_MIN_THICKNESS_MM, _MIN_THICKNESS_RATIO * other_mm))


def _standardise_image(image: Array, mask: Array) -> Array:
    """Return robust scores of `image` in `mask`. Division by the mean within 4 cm removes the coil's bias field."""
    image = (image - min(image[mask].min(), 0)) * mask
    mask_fraction = ndimage.uniform_filter(mask.astype(np.float32), 21)[mask]
    values = image[mask] / np.maximum(ndimage.uniform_filter(image, 21)[mask] / mask_fraction, 1e-30)
    low, median, high = np.quantile(values, [0.15, 0.5, 0.85])
    return np.asarray((values - median) / max(high - low, 1e-6))
