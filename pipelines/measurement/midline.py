"""The mid-sagittal plane. The head is usually rotated, so the scanner's x axis only approximates the patient's left."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, optimize

from pipelines.imaging.resampling import coarsen_volume, sample_points
from pipelines.imaging.volume import Array, Volume

_MIN_SIDE_FRACTION = 0.85


@dataclass(frozen=True, eq=False)
class Midline:
    """The plane through `point` whose unit `normal` points to the patient's left."""

    point: Array
    normal: Array

    @classmethod
    def from_brain_mask(cls, brain: Volume) -> Midline:
        """Return the plane through the centroid of `brain` that maximises its mirror symmetry."""
        coarse = coarsen_volume(brain.with_array(brain.array.astype(np.float32)), 3)
        points = sample_points(coarse.with_array(coarse.array > 0.5), 4000)
        centre, smoothed = points.mean(axis=0), ndimage.gaussian_filter(coarse.array, 1)

        def create_plane(tilt: Array) -> Midline:
            return cls(centre, np.array([1, *tilt]) / np.linalg.norm([1, *tilt]))

        def compute_asymmetry(tilt: Array) -> float:
            candidate = create_plane(tilt)
            mirrored = points - 2 * candidate.compute_offsets_mm(points)[:, None] * candidate.normal
            return -float(ndimage.map_coordinates(smoothed, coarse.grid.to_index(mirrored).T, order=1).mean())

        return create_plane(optimize.brute(compute_asymmetry, [(-0.5, 0.5)] * 2, Ns=7))

    def compute_offsets_mm(self, points: Array) -> Array:
        """Return the signed distances of `points` from the plane, positive on the left."""
        return np.asarray((points - self.point) @ self.normal)

    def classify_side(self, points: Array) -> str:
        """Return "left" or "right" if most of `points` are on that side, and otherwise "midline"."""
        left_mm = self.compute_offsets_mm(points)
        if np.mean(left_mm > 1) > _MIN_SIDE_FRACTION:
            return "left"
        return "right" if np.mean(left_mm < -1) > _MIN_SIDE_FRACTION else "midline"
