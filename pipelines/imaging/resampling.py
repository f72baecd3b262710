"""Resampling of images and label maps between grids."""

import cc3d
import fill_voids
import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from pipelines.imaging.itk import to_itk, to_itk_geometry, to_itk_transform
from pipelines.imaging.volume import Array, Box, Grid, Volume, get_bounding_box, transform_points
from pipelines.vocabulary import REPORTED_LABELS, THICK_SLICE_MM

IDENTITY = np.eye(4)
_LANCZOS_RADIUS = 3


def coarsen_volume(volume: Volume, spacing_mm: float | Array) -> Volume:
    """Average blocks of `volume` into voxels no larger than about `spacing_mm`. Subsampling would keep the noise."""
    factors = np.clip((spacing_mm / volume.grid.spacing_mm + 0.15).astype(int), 1, volume.grid.shape)
    if factors.max() == 1:
        return volume
    array = _average_blocks(volume.array, factors)
    steps, origin = volume.grid.affine[:3, :3] * factors, volume.grid.to_patient((factors - 1) / 2)
    return Volume(array, Grid.from_steps(array.shape, steps, origin))


def _average_blocks(array: Array, factors: Array) -> Array:
    """Return the float32 mean of each whole block of shape `factors`. ITK would first copy all of `array`."""
    for axis in np.flatnonzero(factors > 1):
        factor, leading_axes = factors[axis], (slice(None),) * axis
        stop = array.shape[axis] // factor * factor
        first, second, *remaining = (array[*leading_axes, start:stop:factor] for start in range(factor))
        array = np.add(first, second, dtype=np.float32)
        for subarray in remaining:
            array += subarray
    return np.asarray(np.divide(array, factors.prod(), dtype=np.float32))


def resample(volume: Volume, grid: Grid, matrix: Array = IDENTITY, *, cubic: bool = False) -> Volume:
    """Interpolate `volume` on `grid`, linearly unless `cubic`. The result is float32, and 0 outside `volume`.

    `matrix` maps the patient coordinates of `grid` to those of `volume`.
    """
    size, geometry = grid.shape[::-1], to_itk_geometry(grid)
    interpolator = sitk.sitkBSpline if cubic else sitk.sitkLinear
    image = sitk.Resample(to_itk(volume), size, to_itk_transform(matrix), interpolator, *geometry, 0, sitk.sitkFloat32)
    return Volume(sitk.GetArrayFromImage(image), grid)


def resample_antialiased(volume: Volume, grid: Grid, matrix: Array = IDENTITY) -> Volume:
    """Apply `resample` after averaging the voxels of `volume` that are much smaller than those of `grid`."""
    return resample(coarsen_volume(volume, grid.spacing_mm.min()), grid, matrix)


def has_thick_slices(grid: Grid) -> bool:
    """Return whether the largest spacing of `grid` exceeds `THICK_SLICE_MM`."""
    return bool(grid.spacing_mm.max() > THICK_SLICE_MM)


def subdivide_slices(volume: Volume) -> Volume:
    """Return `volume` with thick slices divided into ones of about 1 mm, by Lanczos interpolation.

    Linear interpolation would add twice as much blur as the slice profile has, which enlarges bright lesions.
    """
    if not has_thick_slices(volume.grid):
        return volume
    axis = int(volume.grid.spacing_mm.argmax())
    factors = np.where(np.arange(3) == axis, round(volume.grid.spacing_mm[axis]), 1)
    count, factor = volume.grid.shape[axis], int(factors[axis])
    positions = ((np.arange(count * factor) + 0.5) / factor - 0.5).clip(0, count - 1)
    offsets = positions[:, None] - np.arange(count)
    weights = np.sinc(offsets) * np.sinc(offsets / _LANCZOS_RADIUS) * (np.abs(offsets) < _LANCZOS_RADIUS)
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    array = np.tensordot(weights, volume.array.astype(np.float32), (1, axis)).clip(volume.array.min())
    array = np.ascontiguousarray(np.moveaxis(array, 0, axis))
    origin = volume.grid.to_patient((1 / factors - 1) / 2)
    return Volume(array, Grid.from_steps(array.shape, volume.grid.affine[:3, :3] / factors, origin))


def resample_averaged(volume: Volume, grid: Grid, matrix: Array = IDENTITY, *, step_mm: float) -> Volume:
    """Resample `volume` like `resample`, but average over each voxel of `grid`, at samples at most `step_mm` apart."""
    factors = np.ceil(grid.spacing_mm / step_mm - 0.05).clip(1).astype(int)
    origin = grid.to_patient(-(factors - 1) / (2 * factors))
    fine = resample(volume, Grid.from_steps(tuple(grid.shape * factors), grid.affine[:3, :3] / factors, origin), matrix)
    return Volume(_average_blocks(fine.array, factors), grid)


def compute_coverage_mask(source: Grid, grid: Grid, matrix: Array = IDENTITY) -> Array:
    """Return a mask of the voxels of `grid` that `matrix` maps into the field of view of `source`."""
    single_voxel = Grid.from_steps((1, 1, 1), source.affine[:3, :3] * source.shape, source.centre)
    return resample(Volume(np.ones((1, 1, 1), np.float32), single_voxel), grid, matrix).array > 0


def compute_unpadded_mask(image: Volume, brain: Array) -> Array:
    """Return a mask that is False where a block of `image` within `brain` is zero, as in a zero-padded short series."""
    zeros = brain & (image.array == 0)
    if zeros.any():
        zeros &= ~fill_voids.fill(image.array != 0).astype(bool)
        return np.asarray(~ndimage.maximum_filter(ndimage.minimum_filter(zeros, 5), 5))
    return np.asarray(~zeros)


def is_inside(grid: Grid, points: Array) -> Array:
    """Return whether each of the patient positions `points` is within the field of view of `grid`."""
    indices = grid.to_index(points)
    return np.asarray(((indices >= -0.5) & (indices <= np.array(grid.shape) - 0.5)).all(axis=-1))


def sample_points(mask: Volume, count: int) -> Array:
    """Return the patient positions of up to `count` voxels of `mask`, sampled uniformly with a fixed seed."""
    voxels = np.flatnonzero(mask.array)
    selected = np.random.default_rng(0).choice(voxels, min(count, len(voxels)), replace=False)
    return mask.grid.to_patient(np.column_stack(np.unravel_index(np.sort(selected), mask.grid.shape)))


def regrid_labels(labels: Volume, grid: Grid) -> Volume:
    """Return the label map `labels` on `grid`, preserving the volume of every lesion to the nearest voxel.

    With point sampling or a partial volume threshold, a small lesion's volume would depend on the slice positions. Here
    each lesion is assigned the voxels with its highest partial volume, until they total its volume inside `grid`.
    """
    reoriented = labels.reorient(grid.directions)
    offset = reoriented.grid.to_index(grid.affine[:3, 3]).round().astype(int)
    box = tuple(map(slice, offset, offset + grid.shape, strict=True))
    if reoriented.grid.crop(box).matches(grid):  # the voxels coincide
        return Volume(resample(reoriented, grid).array.round().astype(np.uint8), grid)
    result = np.zeros(grid.shape, np.uint8)
    for label in (label for label in REPORTED_LABELS if label in reoriented.array):
        lesions = cc3d.connected_components(np.ascontiguousarray(reoriented.array == label))
        for lesion_id, box in enumerate(ndimage.find_objects(lesions), 1):
            lesion = Volume(lesions[box] == lesion_id, reoriented.grid.crop(box))
            if (target := _get_enclosing_box(lesion.grid, grid)) is not None:
                _assign_voxels(result[target], _compute_partial_volume(lesion, grid.crop(target)), label)
    return Volume(result, grid)


def _get_enclosing_box(source: Grid, grid: Grid) -> Box | None:
    corners = np.array(list(np.ndindex(2, 2, 2))) * (np.array(source.shape) + 1) - 1
    indices = transform_points(np.linalg.inv(grid.affine) @ source.affine, corners)
    start = np.maximum(np.floor(indices.min(axis=0)), 0).astype(int)
    stop = np.minimum(np.ceil(indices.max(axis=0)) + 1, grid.shape).astype(int)
    return tuple(map(slice, start.tolist(), stop.tolist(), strict=True)) if (stop > start).all() else None


def _compute_partial_volume(mask: Volume, grid: Grid) -> Array:
    # Interpolation replicates the border voxels, so the mask is padded with zeros.
    padded = mask.grid.crop(tuple(slice(-1, size + 1) for size in mask.grid.shape))
    return resample_averaged(Volume(np.pad(mask.array, 1), padded), grid, step_mm=mask.grid.spacing_mm.min() / 2).array


def _assign_voxels(labels: Array, fraction: Array, label: int) -> None:
    unlabelled = np.flatnonzero((fraction > 0) & (labels == 0))
    voxel_count = round(float(fraction.sum(dtype=np.float64)))
    selected = unlabelled[np.argsort(-fraction.ravel()[unlabelled], kind="stable")[:voxel_count]]
    labels[np.unravel_index(selected, labels.shape)] = label


def get_mask_box(mask: Volume, margin_mm: float) -> Box:
    """Return the bounding box of `mask`, enlarged by `margin_mm`."""
    return get_bounding_box(mask.array, round(margin_mm / mask.grid.spacing_mm.min()))


def transform_labels(labels: Volume, grid: Grid, matrix: Array) -> Volume:
    """Resample `labels` on `grid` through `matrix`, for display only: volumes are not preserved."""
    result = np.zeros(grid.shape, np.uint8)
    for label in np.flatnonzero(np.bincount(labels.array.ravel())[1:]) + 1:
        result[resample(labels.with_array(labels.array == label), grid, matrix).array >= 0.5] = label
    return Volume(result, grid)
