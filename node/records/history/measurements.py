"""Converts stored comparisons to the input of the response rules. This module imports no image library."""

from typing import Any

from db.documents import Measurements, TrackedLesion, TrackedLesions
from pipelines.measurement.lesion_types import Lesion, LesionStatus
from pipelines.vocabulary import Label


def read_lesions(content: TrackedLesions | None, label: Label) -> list[Lesion] | None:
    """Return the lesions of `label` in `content`, or None if they are not tracked."""
    if content is None or (lesions := content.lesions if label is Label.CE else content.ne_lesions) is None:
        return None
    return [_to_lesion(lesion, label) for lesion in lesions]


def _to_lesion(lesion: TrackedLesion, label: Label) -> Lesion:
    fields: dict[str, Any] = vars(lesion) | {"status": LesionStatus(lesion.status)}
    return Lesion(**fields, label=label)


def get_ne_products_mm2(measurements: Measurements) -> list[float]:
    """Return the products of the diameters of the measurable NE lesions in `measurements`, in descending order."""
    measurable = (lesion for lesion in measurements.ne_lesions if lesion.is_measurable)
    return sorted((round(lesion.long_mm * lesion.short_mm, 2) for lesion in measurable), reverse=True)
