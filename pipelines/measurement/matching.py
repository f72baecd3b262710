"""Matches the lesion components of one exam with those of the previous exam."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import ConvexHull, KDTree

from pipelines.imaging.volume import Array

type Links = dict[tuple[int, int], float]
"""Maps the indices of an earlier and a later component to the number of points in their overlap."""

_MAX_OVERLAP_DISTANCE_MM, _MIN_OVERLAP_FRACTION = 1.2, 0.1
_MAX_CONTACT_GAP_MM, _MAX_BRAIN_SHIFT_MM = 2.5, 5
_SAMPLE_POINT_COUNT = 5000


def match_lesions(earlier: Sequence[Array], later: Sequence[Array]) -> Links:
    """Return the links between `earlier` and `later`, which hold each component's points in a common frame.

    Overlapping components are linked. A component without overlap is linked to one that it touches. Two unlinked
    components are linked if brain shift explains their distance, or if one lies within the ring of the other.
    """
    trees = [KDTree(points, leafsize=64, balanced_tree=False, compact_nodes=False) for points in earlier]
    earlier_boxes = [(points.min(axis=0), points.max(axis=0)) for points in earlier]
    later_boxes = [(points.min(axis=0), points.max(axis=0)) for points in later]
    links: Links = {}
    gaps_mm: dict[tuple[int, int], float] = {}
    for before, after in np.ndindex(len(earlier), len(later)):
        first, second = earlier[before], later[after]
        (first_low, first_high), (second_low, second_high) = earlier_boxes[before], later_boxes[after]
        if np.maximum(first_low - second_high, second_low - first_high).max() > _MAX_BRAIN_SHIFT_MM:
            continue
        # A subsample detects the overlap of two large components. Every other pair is decided on all points.
        point_count = min(len(first), len(second))
        for stride in dict.fromkeys([1 + point_count // _SAMPLE_POINT_COUNT, 1]):
            distances_mm = trees[before].query(second[::stride], distance_upper_bound=_MAX_BRAIN_SHIFT_MM)[0]
            overlap = stride * int(np.count_nonzero(distances_mm <= _MAX_OVERLAP_DISTANCE_MM))
            if overlap >= _MIN_OVERLAP_FRACTION * point_count:
                links[before, after] = overlap
                break
        gaps_mm[before, after] = distances_mm.min()
    for (before, after), gap_mm in sorted(gaps_mm.items(), key=lambda item: item[1]):
        is_unlinked = all(before != linked for linked, _ in links), all(after != linked for _, linked in links)
        if (any(is_unlinked) and gap_mm <= _MAX_CONTACT_GAP_MM) or (
            all(is_unlinked) and (gap_mm <= _MAX_BRAIN_SHIFT_MM or _is_enclosed(earlier[before], later[after]))
        ):
            links[before, after] = 0
    return links


def _is_enclosed(first: Array, second: Array) -> bool:
    """Return whether the centroid of the point set with the smaller extent is inside the convex hull of the other."""
    inner, outer = sorted((first, second), key=lambda points: float(np.ptp(points, axis=0).sum()))
    if len(outer) < 5:
        return False
    faces = ConvexHull(outer, qhull_options="QJ").equations
    return bool((faces @ [*inner.mean(axis=0), 1]).max() <= 0)
