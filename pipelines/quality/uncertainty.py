"""A model's own uncertainty about its outline, from the probabilities of its labels."""

from collections.abc import Iterator, Mapping

import numpy as np

from pipelines.imaging.volume import Array, Volume
from pipelines.quality.alternatives import Alternative, AlternativeVolumes, Interval
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.vocabulary import Label

# The probabilities, in per cent, between which a voxel is uncertain.
_POSSIBLE_PERCENT, _CONFIDENT_PERCENT = 10, 90
# An outline needs review if its uncertain voxels exceed both this volume and this multiple of the outline. NE fades
# gradually into the brain, so a good outline of it has many uncertain voxels too.
_MAX_UNCERTAIN_ML, _MAX_UNCERTAIN_RATIO = {Label.CE: 1.0, Label.NE: 5.0}, {Label.CE: 1, Label.NE: 2}


def measure_margins(labels: Volume, confidence: Mapping[Label, Array]) -> dict[Label, Interval]:
    """Return the volume in mL of each label's voxels of intermediate `confidence`, inside and outside `labels`."""
    margins = {}
    for label, percent in confidence.items():
        is_inside = labels.array == label
        inner_count = np.count_nonzero(is_inside & (percent < _CONFIDENT_PERCENT))
        outer_count = np.count_nonzero(~is_inside & (percent > _POSSIBLE_PERCENT))
        margins[label] = int(inner_count) * labels.grid.voxel_ml, int(outer_count) * labels.grid.voxel_ml
    return margins


def apply_margins(volumes_ml: Mapping[Label, float], margins_ml: Mapping[Label, Interval]) -> AlternativeVolumes:
    """Return the lower and upper alternatives of `volumes_ml`, given the inner and outer `margins_ml`."""
    return {
        Alternative.LOWER: {label: round(max(ml - margins_ml[label][0], 0), 3) for label, ml in volumes_ml.items()},
        Alternative.UPPER: {label: round(ml + margins_ml[label][1], 3) for label, ml in volumes_ml.items()},
    }


def check_margins(volumes_ml: Mapping[Label, float], margins_ml: Mapping[Label, Interval]) -> Iterator[QualityFinding]:
    """Request a review where `margins_ml` are large, both absolutely and relative to `volumes_ml`."""
    for label, max_uncertain_ml in _MAX_UNCERTAIN_ML.items():
        if label not in volumes_ml:
            continue
        volume_ml, uncertain_ml = volumes_ml[label], sum(margins_ml[label])
        if uncertain_ml > max(max_uncertain_ml, _MAX_UNCERTAIN_RATIO[label] * volume_ml):
            message = (
                f"The model is uncertain about {uncertain_ml:.1f} mL in and around {volume_ml:.1f} mL of {label.name}."
            )
            yield QualityFinding(FindingCode.UNCERTAIN_OUTLINE, Severity.REVIEW, message)
