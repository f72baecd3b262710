"""Checks whether an exam's field of view covers the lesions of an earlier exam."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipelines.imaging.resampling import compute_unpadded_mask, is_inside
from pipelines.imaging.volume import Array, Volume, transform_points
from pipelines.measurement.lesions import find_components
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import Label

# A smaller unseen part is within the error of the registration, or too small to change a category.
_MIN_UNSEEN_ML = {Label.CE: 0.05, Label.NE: 1.0}
_MIN_UNSEEN_FRACTION = 0.05


@dataclass(frozen=True, eq=False)
class LesionSite:
    """The region that a lesion occupied in an earlier exam."""

    label: Label
    volume_ml: float
    points: Array
    """Patient coordinates, about 1 mm apart."""


def get_lesion_sites(labels: Volume) -> list[LesionSite]:
    """Return the CE lesions in `labels`, then the NE lesions, omitting those under `_MIN_UNSEEN_ML`."""
    return [
        LesionSite(label, component.volume_ml, component.points)
        for label, min_unseen_ml in _MIN_UNSEEN_ML.items()
        for component in find_components(labels, label)
        if not component.is_subthreshold and component.volume_ml >= min_unseen_ml
    ]


def find_unseen_lesion(lesions: Iterable[LesionSite], exam: Segmentation, to_exam: Array) -> LesionSite | None:
    """Return the first of `lesions` that some sequence of `exam` does not show.

    `to_exam` is the 4x4 matrix from the patient coordinates of `lesions` to those of `exam`.
    """
    for lesion in (lesion for lesion in lesions if lesion.label in exam.measured_labels):
        fraction = _measure_unseen_fraction(exam, transform_points(to_exam, lesion.points))
        if fraction >= _MIN_UNSEEN_FRACTION and fraction * lesion.volume_ml >= _MIN_UNSEEN_ML[lesion.label]:
            return lesion
    return None


def _measure_unseen_fraction(exam: Segmentation, points: Array) -> float:
    """Return the fraction of `points` outside the field of view of any sequence of `exam`.

    The aligned grid ends with the reference's field of view, and each aligned image is 0 outside its own.
    """
    grid = exam.brain.grid
    is_seen = is_inside(grid, points)
    voxels = tuple(grid.to_index(points).round().astype(int).clip(0, np.array(grid.shape) - 1).T)
    for image in exam.aligned_images.values():
        if np.mean(image.array[voxels] == 0) >= _MIN_UNSEEN_FRACTION / len(exam.aligned_images):
            is_seen &= compute_unpadded_mask(image, np.ones(grid.shape, bool))[voxels]
    return 1 - float(is_seen.mean())
