"""The lesion-wise Dice and HD95 of BraTS 2024, for glioma after treatment and for meningioma."""

from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from typing import Any

import cc3d
import numpy as np

from pipelines.imaging.volume import Array, Grid, get_bounding_box
from pipelines.measurement.overlap import compute_dice, compute_hd95
from pipelines.vocabulary import Label


@dataclass(frozen=True)
class Region:
    """A scored region, with the parameters that group its voxels into lesions."""

    labels: tuple[Label, ...]
    dilation_steps: int
    size_threshold: int
    """Lesions of this size or less are ignored."""
    merged_through: tuple[str, ...] = ()


GLIOMA_REGIONS = {
    "ET": Region((Label.CE,), 3, 10, ("NETC", "RC")),
    "NETC": Region((Label.CORE,), 5, 20, ("ET", "RC")),
    "RC": Region((Label.CAVITY,), 5, 20, ("ET", "NETC")),
    # The challenge's code uses 3 dilation steps, although 5 were evidently intended.
    "SNFH": Region((Label.NE,), 3, 20, ("ET", "RC", "NETC")),
    "TC": Region((Label.CE, Label.CORE), 3, 20),
    "WT": Region((Label.CE, Label.CORE, Label.NE), 3, 20),
}
GTV_REGION = Region((Label.CE,), 1, 50)
MARGIN_VOXELS = 6
"""Arrays that are cropped to their labels need this many voxels around them."""
_PENALTY_MM = 337


def score_glioma(reference: Array, prediction: Array, grid: Grid) -> dict[str, dict[str, Any]]:
    """Return the lesion-wise scores of `prediction` against `reference` for each glioma region."""
    expected = {name: _label_lesions(reference, region, 0) for name, region in GLIOMA_REGIONS.items()}
    actual = {
        name: _label_lesions(prediction, region, region.size_threshold) for name, region in GLIOMA_REGIONS.items()
    }
    scores = {}
    for name, region in GLIOMA_REGIONS.items():
        pair = [expected[name], actual[name]]
        for neighbour in region.merged_through:
            pair = [_merge_lesions(pair[0], expected[neighbour]), _merge_lesions(pair[1], actual[neighbour])]
        scores[name] = _score_region(pair[0], pair[1], region, grid, _PENALTY_MM, counts_false_positives=True)
    return scores


def score_meningioma(reference: Array, prediction: Array, grid: Grid) -> dict[str, dict[str, Any]]:
    """Return the lesion-wise GTV scores of `prediction` against `reference`. False positives are not penalised.

    `grid` must be that of the uncropped file, because the penalty for a missed lesion is its diagonal in voxels.
    """
    max_ignored_voxels = GTV_REGION.size_threshold / (1000 * grid.voxel_ml)
    pair = _label_lesions(reference, GTV_REGION, 0), _label_lesions(prediction, GTV_REGION, max_ignored_voxels)
    penalty_mm = float(np.linalg.norm(grid.shape))
    return {"GTV": _score_region(*pair, GTV_REGION, grid, penalty_mm, counts_false_positives=False)}


def select_labels(labels: Array, selected: tuple[Label, ...]) -> Array:
    """Return the mask of the voxels of `labels` that have any of `selected`."""
    return np.asarray(np.logical_or.reduce([labels == label for label in selected]))


def _dilate_mask(mask: Array, steps: int) -> Array:
    """Dilate `mask` with the 18-neighbour element, as a union of three squares: ten times as fast as scipy."""

    def dilate_axis(array: Array, axis: int) -> Array:
        result, source = np.moveaxis(array.copy(), axis, 0), np.moveaxis(array, axis, 0)
        result[1:] |= source[:-1]
        result[:-1] |= source[1:]
        return np.moveaxis(result, 0, axis)

    result = np.zeros_like(mask)
    if mask.any():
        cropped = mask[box := get_bounding_box(mask, steps)]
        for _ in range(steps):
            cropped = np.logical_or.reduce([reduce(dilate_axis, axes, cropped) for axes in combinations(range(3), 2)])
        result[box] = cropped
    return result


def _label_lesions(labels: Array, region: Region, max_ignored_voxels: float) -> Array:
    """Return the lesions of `region` in `labels` as components numbered from 1."""
    mask = select_labels(labels, region.labels)
    components = cc3d.connected_components(_dilate_mask(mask, region.dilation_steps), connectivity=26) * mask
    if max_ignored_voxels and mask.any():
        components[mask] *= (np.bincount(components[mask]) > max_ignored_voxels + 1e-6)[components[mask]]
    return np.asarray(components)


def _get_ids(components: Array) -> list[int]:
    return list(np.flatnonzero(np.bincount(components[components > 0])).tolist())


def _merge_lesions(lesions: Array, neighbours: Array) -> Array:
    """Merge the `lesions` that touch the same lesion of `neighbours`. Each joins the first that it touches."""
    lesion_ids = _get_ids(lesions)
    if len(lesion_ids) < 2:
        return lesions
    lookup, unmerged_ids = np.arange(max(lesion_ids) + 1, dtype=lesions.dtype), set(lesion_ids)
    for neighbour_id in _get_ids(neighbours):
        adjacent_ids = sorted(unmerged_ids.intersection(_get_ids(lesions[_dilate_mask(neighbours == neighbour_id, 1)])))
        lookup[adjacent_ids] = adjacent_ids[:1]
        unmerged_ids -= set(adjacent_ids)
    return np.asarray(lookup[lesions])


def _score_region(
    expected: Array, actual: Array, region: Region, grid: Grid, penalty_mm: float, *, counts_false_positives: bool
) -> dict[str, Any]:
    dices, distances_mm, unmatched, miss_count = [], [], set(_get_ids(actual)), 0
    for lesion_id in _get_ids(expected):
        lesion = expected == lesion_id
        matches = _get_ids(actual[_dilate_mask(lesion, region.dilation_steps)])
        unmatched -= set(matches)
        if np.count_nonzero(lesion) * grid.voxel_ml * 1000 > region.size_threshold + 1e-6:
            union = np.isin(actual, matches, kind="table") if matches else np.zeros_like(lesion)
            dices.append(compute_dice(lesion, union))
            distances_mm.append(compute_hd95(lesion, union, grid.spacing_mm) if matches else penalty_mm)
            miss_count += not matches
    penalty_count = len(unmatched) * counts_false_positives
    count = len(dices) + penalty_count
    return {
        "dice": sum(dices) / count if count else 1.0,
        "hd95": (sum(filter(None, distances_mm)) + penalty_mm * penalty_count) / count if count else 0.0,
        "tp": len(dices) - miss_count,
        "fp": len(unmatched),
        "fn": miss_count,
        "is_empty": not count,
    }
