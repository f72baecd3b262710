"""Panels that show the same slice in several visits."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pipelines.imaging.resampling import IDENTITY, resample, transform_labels
from pipelines.imaging.volume import Array, Grid, get_bounding_box
from pipelines.measurement.lesion_types import Lesion, LesionStatus
from pipelines.plotting.overview import create_slicers
from pipelines.plotting.page import VisitColumn
from pipelines.plotting.slices import Slicer, find_key_slices
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import Label

_PIXELS_PER_MM = 4


def create_visit_columns(
    priors: Sequence[tuple[str, Segmentation, Array]], title: str, current: Segmentation, lesions: Sequence[Lesion]
) -> list[VisitColumn]:
    """Return a column for each of `priors` and one with `title` for `current`, in which `lesions` are annotated.

    Each prior is a title, a segmentation, and the matrix from the current visit's coordinates to the prior's.
    """
    grid = current.brain.grid
    index = _select_slice(priors, current, lesions)
    plane = grid.crop((slice(index, index + 1), *get_bounding_box(current.brain.array, 12)[1:]))
    columns = []
    for visit_title, visit, matrix in [*priors, (title, current, IDENTITY)]:
        labels, panels = transform_labels(visit.aligned_labels, plane, matrix), []
        for role, volume_slicer in create_slicers(visit).items():
            slicer = Slicer(resample(volume_slicer.image, plane, matrix), labels, volume_slicer.window)
            panels.append(slicer.draw_panel(0, 0, role.clinical_name, _PIXELS_PER_MM))
        columns.append(VisitColumn(visit_title, panels))
    _annotate_lesions(columns[-1].panels[0], plane, lesions)
    return columns


def _select_slice(
    priors: Sequence[tuple[str, Segmentation, Array]], current: Segmentation, lesions: Sequence[Lesion]
) -> int:
    """Return the index of the slice through a new measurable lesion, else with the most CE, else with a prior's CE."""
    labels = current.aligned_labels
    for lesion in lesions:
        if lesion.status is LesionStatus.NEW and lesion.is_measurable:
            index = round(labels.grid.to_index(np.array(lesion.centre_lps))[0])
            return int(np.clip(index, 0, labels.grid.shape[0] - 1))
    for _, visit, matrix in priors:
        if Label.CE not in labels.array and visit.volumes_ml.get(Label.CE):
            labels = transform_labels(visit.aligned_labels, labels.grid, matrix)
    return find_key_slices(labels.array)[0]


def _annotate_lesions(panel: Image.Image, plane: Grid, lesions: Sequence[Lesion]) -> None:
    draw, font = ImageDraw.Draw(panel), ImageFont.load_default(7 * _PIXELS_PER_MM)
    for lesion in (candidate for candidate in lesions if candidate.centre_lps and candidate.long_mm):
        depth, row, column = plane.to_index(np.array(lesion.centre_lps)) * plane.spacing_mm
        if abs(depth) <= (radius_mm := (lesion.long_mm or 0) / 2):
            position = column * _PIXELS_PER_MM, (row - radius_mm - 7) * _PIXELS_PER_MM
            draw.text(position, lesion.name, "white", font, "mm", stroke_width=3, stroke_fill="black")
