"""Reading, remapping and grid checks of label maps."""

from pathlib import Path

import numpy as np

from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import read_nifti
from pipelines.imaging.volume import Volume
from pipelines.research.labels.schemes import LabelMapping


def read_labels(path: Path) -> Volume:
    """Read the label map at `path` as uint8, without remapping its values."""
    labels = read_nifti(path)
    integers = labels.array.astype(np.uint8)
    if labels.array.dtype != np.uint8 and not np.allclose(integers, labels.array, atol=1e-3):
        integers = labels.array.round().clip(0, 255).astype(np.uint8)
        if not np.allclose(integers, labels.array, atol=1e-3):
            raise UnusableInputError(f"{path} is not a label map: its values must be integers from 0 to 255.")
    return labels.with_array(integers)


def get_label_values(labels: Volume) -> set[int]:
    """Return the distinct non-zero values in `labels`."""
    return set(np.flatnonzero(np.bincount(labels.array[labels.array > 0])).tolist())


def remap_labels(labels: Volume, mapping: LabelMapping, path: Path) -> Volume:
    """Convert `labels` to `Label` values by `mapping`. An unmapped value raises an error that names `path`."""
    if unknown := get_label_values(labels) - mapping.keys():
        description = ", ".join(f"{value} for {label.name}" for value, label in mapping.items())
        raise UnusableInputError(f"{path} holds label {min(unknown)}, but is read as {description}. Name its labels.")
    lookup = np.zeros(256, np.uint8)
    lookup[list(mapping)] = list(mapping.values())
    return labels.with_array(lookup[labels.array])


def match_grid(volume: Volume, reference: Volume, path: Path, reference_path: Path) -> Volume:
    """Return `volume` in the axis order of `reference`. It is never resampled.

    Grids that differ in any other way raise UnusableInputError, which names `path` and `reference_path`.
    """
    reoriented = volume.reorient(reference.grid.directions)
    actual, expected = reoriented.grid, reference.grid
    if actual.shape != expected.shape or not np.allclose(actual.affine, expected.affine, atol=0.01):
        raise UnusableInputError(
            f"{path} and {reference_path} lie on different grids: they differ in size, spacing, direction or origin. "
            "Align and resample them first."
        )
    return reference.with_array(reoriented.array)
