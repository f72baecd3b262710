"""Dice and HD95 of two masks."""

from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree
from surface_distance.lookup_tables import ENCODE_NEIGHBOURHOOD_3D_KERNEL, create_table_neighbour_code_to_surface_area

from pipelines.imaging.volume import Array, get_bounding_box

_get_area_table = lru_cache(create_table_neighbour_code_to_surface_area)


def compute_dice(first: Array, second: Array) -> float:
    """Return the Dice coefficient of the boolean masks `first` and `second`, which is 1 if both are empty."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return float(2 * np.count_nonzero(first & second) / total) if total else 1.0


def compute_hd95(first: Array, second: Array, spacing_mm: Array) -> float | None:
    """Return the HD95 of the masks `first` and `second` in mm, or None if exactly one is empty.

    It is the larger of the two directed 95th percentiles, weighted by surface area as in BraTS.
    """
    if not (first.any() and second.any()):
        return None if first.any() or second.any() else 0.0
    surfaces, percentiles = [_extract_surface(mask, spacing_mm) for mask in (first, second)], []
    for (points, areas), (other_points, _) in (surfaces, surfaces[::-1]):
        distances_mm = KDTree(other_points, balanced_tree=False).query(points)[0]
        order = np.argsort(distances_mm)
        fractions = np.cumsum(areas[order]) / areas.sum()
        percentiles.append(distances_mm[order[min(int(np.searchsorted(fractions, 0.95)), len(order) - 1)]])
    return float(max(percentiles))


def _extract_surface(mask: Array, spacing_mm: Array) -> tuple[Array, Array]:
    """Return the voxel corners on the surface of `mask` in mm, and the area at each. Axes are in NIfTI order."""
    box = get_bounding_box(mask)
    padded = np.pad(mask[box], 1).T.astype(np.uint8)
    codes = np.zeros([size - 1 for size in padded.shape], np.uint8)
    for corner, bit in np.ndenumerate(ENCODE_NEIGHBOURHOOD_3D_KERNEL):
        window = tuple(slice(start, start + size) for start, size in zip(corner, codes.shape, strict=True))
        codes += padded[window] * np.uint8(bit)
    is_surface, spacing = (codes > 0) & (codes < 255), tuple(spacing_mm[::-1].round(6))
    corners = np.argwhere(is_surface) + [part.start for part in box[::-1]]
    return corners * spacing, _get_area_table(spacing)[codes[is_surface]]
