"""Remeasurement of a stored exam, from fewer sequences or with coarser slices."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from pipelines.chain.segmentation import segment_aligned_images
from pipelines.errors import UnusableInputError
from pipelines.imaging.resampling import regrid_labels, resample, resample_averaged, subdivide_slices
from pipelines.imaging.volume import Array, Grid
from pipelines.inference.engine import Model
from pipelines.quality.uncertainty import apply_margins
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import Role, format_roles, get_reference_role


def remeasure_segmentation(
    stored: Segmentation, model: Model, roles: Collection[Role], slice_steps: Mapping[Role, Array]
) -> Segmentation:
    """Return `stored` with the labels that `model` gives for the aligned images of `roles`.

    `slice_steps` has, for each sequence to be simulated, the vector in mm from one slice to the next.
    """
    if model.manifest.select_channels(roles) is None:
        raise UnusableInputError(f"The model {model.identity.name} cannot work from {format_roles(roles)}.")
    images, grid = {role: stored.aligned_images[role] for role in roles}, stored.brain.grid
    slice_grids = {role: _create_slice_grid(grid, step) for role, step in slice_steps.items()}
    for role, slice_grid in slice_grids.items():
        images[role] = resample(subdivide_slices(resample_averaged(images[role], slice_grid, step_mm=1)), grid)
    outline = segment_aligned_images(model, images, stored.brain)
    aligned_labels = regrid_labels(outline.labels, grid)
    # As for an acquired exam, volumes and diameters are measured on the grid of the reference sequence.
    labels = regrid_labels(aligned_labels, slice_grids.get(get_reference_role(roles), stored.labels.grid))
    measured_labels = model.manifest.reported_labels
    result = replace(stored, labels=labels, aligned_labels=aligned_labels, measured_labels=measured_labels)
    return replace(result, alternative_volumes_ml=apply_margins(result.volumes_ml, outline.margins_ml))


def _create_slice_grid(grid: Grid, step: Array) -> Grid:
    """Return `grid` with slices of the length of `step`, along its axis that is most parallel to `step`."""
    spacing_mm = grid.spacing_mm
    spacing_mm[np.abs(step @ grid.directions).argmax()] = np.linalg.norm(step)
    return grid.with_spacing(spacing_mm)
