"""Alternative plausible volumes of one exam, and the intervals that they span."""

import math
from collections.abc import Iterable, Mapping
from enum import StrEnum

from pipelines.vocabulary import MIN_LESION_ML, Label


class Alternative(StrEnum):
    """The source of an alternative volume. The values are part of the public interface."""

    LOWER = "lower"
    """Only the voxels that the model is confident of."""
    UPPER = "upper"
    """Every voxel that the model does not rule out."""
    SECOND_READER = "second_reader"


type AlternativeVolumes = Mapping[Alternative, Mapping[Label, float]]
type AlternativeRatios = Mapping[Alternative, Mapping[Label, float]]
type Interval = tuple[float, float]


def get_intervals(volumes_ml: Mapping[Label, float], alternatives: AlternativeVolumes) -> dict[Label, Interval]:
    """Return the range of each of `volumes_ml` and its `alternatives`. A label without alternatives is omitted."""
    return {
        label: (min(volume_ml, *alternatives_ml), max(volume_ml, *alternatives_ml))
        for label, volume_ml in volumes_ml.items()
        if (alternatives_ml := [volumes[label] for volumes in alternatives.values() if label in volumes])
    }


def to_interval_fields(intervals_ml: Mapping[Label, Interval], labels: Iterable[Label]) -> dict[str, float | None]:
    """Return the output fields for the bounds of each of `labels`, which are None if `intervals_ml` lacks it."""
    return {
        key: bound_ml
        for label in labels
        for key, bound_ml in zip(label.interval_keys, intervals_ml.get(label, (None, None)), strict=True)
    }


def get_ratios(volumes_ml: Mapping[Label, float], alternatives: AlternativeVolumes) -> AlternativeRatios:
    """Return the ratios of `alternatives` to `volumes_ml`, with infinity where only the alternative has a lesion."""

    def get_ratio(alternative_ml: float, result_ml: float) -> float:
        if result_ml >= MIN_LESION_ML:
            return alternative_ml / result_ml
        return math.inf if alternative_ml >= MIN_LESION_ML else 1

    return {
        alternative: {label: get_ratio(volume_ml, volumes_ml[label]) for label, volume_ml in volumes.items()}
        for alternative, volumes in alternatives.items()
    }
