"""Checks that frames form one regular volume. They are mandatory, because converters accept many invalid stacks."""

import math
from collections.abc import Sequence

import numpy as np

from pipelines.dicom.header import Frame
from pipelines.errors import UnusableInputError
from pipelines.imaging.volume import Array, Grid
from pipelines.limits import MAX_VOXELS

_COSINE_TOLERANCE = 2e-3
_POSITION_TOLERANCE_MM = 0.02
_SHEAR_TOLERANCE_MM = 0.3


def _get_normal(frame: Frame) -> Array:
    return np.cross(frame.orientation[:3], frame.orientation[3:])


def are_parallel(frames: Sequence[Frame]) -> bool:
    """Return whether all `frames` have the same orientation."""
    return bool(np.ptp([frame.orientation for frame in frames], axis=0).max() < _COSINE_TOLERANCE)


def has_duplicate_positions(frames: Sequence[Frame]) -> bool:
    """Return whether two of the parallel `frames` have the same position along their normal."""
    offsets_mm = np.sort(np.array([frame.position for frame in frames]) @ _get_normal(frames[0]))
    return bool((np.diff(offsets_mm) < _POSITION_TOLERANCE_MM).any())


def arrange_frames(frames: Sequence[Frame]) -> tuple[tuple[Frame, ...], Grid]:
    """Return `frames` sorted along their normal, and their grid.

    Raises UnusableInputError if they are not one regular volume. Its message is a clause about the series.
    """
    _check_frames(frames)
    normal = _get_normal(frames[0])
    ordered = tuple(sorted(frames, key=lambda frame: float(np.dot(frame.position, normal))))
    # Cosines are stored rounded; the nearest rotation has exactly perpendicular axes.
    first = ordered[0]
    left, _, right = np.linalg.svd(np.column_stack([normal, first.orientation[3:], first.orientation[:3]]))
    directions = left @ right
    offsets = (np.array([frame.position for frame in ordered]) - first.position) @ directions
    step_mm = _compute_slice_step(offsets[:, 0])
    if (shear_mm := float(np.abs(offsets[:, 1:]).max())) > _SHEAR_TOLERANCE_MM:
        raise UnusableInputError(f"the stack is sheared: its slices drift {shear_mm:.1f} mm sideways")
    steps = directions * (step_mm, *first.pixel_spacing_mm)
    return ordered, Grid.from_steps((len(ordered), *first.size), steps, np.array(first.position))


def _check_frames(frames: Sequence[Frame]) -> None:
    first = frames[0]
    if len(frames) < 2:
        raise UnusableInputError("it has too few slices (one)")
    if not are_parallel(frames):
        raise UnusableInputError("its slices differ in orientation")
    values = np.array([frame.position + frame.pixel_spacing_mm for frame in frames])
    is_finite = np.isfinite(values).all()
    if not (is_finite and values[:, 3:].min() > 0 and abs(np.linalg.norm(_get_normal(first)) - 1) < 0.01):
        raise UnusableInputError("its position, orientation or pixel spacing is impossible")
    if len({frame.size for frame in frames}) > 1 or np.ptp(values[:, 3:], axis=0).max() > 1e-3:
        raise UnusableInputError("its slices differ in matrix or pixel size")
    if (voxel_count := len(frames) * math.prod(first.size)) > MAX_VOXELS:
        raise UnusableInputError(f"it has {voxel_count:,} voxels, and the limit is {MAX_VOXELS:,}")
    if has_duplicate_positions(frames):
        raise UnusableInputError("it has several images at one position, and no tag tells them apart")


def _compute_slice_step(offsets_mm: Array) -> float:
    """Return the uniform step of `offsets_mm`. SliceThickness is not used, as it excludes the gap between slices."""
    steps = np.diff(offsets_mm)
    median_mm = float(np.quantile(steps, 0.5, method="lower"))
    if steps.max() > 1.5 * median_mm:
        gap_index = int(steps.argmax()) + 1
        raise UnusableInputError(
            f"it has a gap between slices {gap_index} and {gap_index + 1} of {len(offsets_mm)} "
            f"({steps.max():.1f} mm instead of {median_mm:.1f} mm), so images are missing"
        )
    step_mm = float(offsets_mm[-1]) / len(steps)
    tolerance_mm = min(max(0.15, 0.03 * step_mm), step_mm / 4)
    if np.abs(offsets_mm - step_mm * np.arange(len(offsets_mm))).max() > tolerance_mm:
        raise UnusableInputError(f"its slices are unevenly spaced ({steps.min():.2f} to {steps.max():.2f} mm)")
    return step_mm
