"""Rigid registration of two images of one head. Scaling is excluded, because it would change volumes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from pipelines.imaging.itk import to_itk
from pipelines.imaging.resampling import IDENTITY, coarsen_volume, is_inside, resample, sample_points
from pipelines.imaging.volume import Array, Volume, compose_matrix, transform_points


@dataclass(frozen=True)
class _Level:
    spacing_mm: float
    margin_mm: float
    """The included margin of skull and scalp around the brain. It guides the search, but skin and jaw can move."""
    sample_count: int
    first_step_mm: float
    last_step_mm: float


_LEVELS = (_Level(5, 20, 4000, 4, 0.2), _Level(3, 8, 12000, 1, 0.05), _Level(1.5, 3, 30000, 0.3, 0.03))
# A rotation of one radian displaces the brain's voxels by about this distance.
_ROTATION_RADIUS_MM = 60
_EDGE_SPACING_MM = 2.0
_SHIFTS = 2 * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)]).astype(int)


@dataclass(frozen=True, eq=False)
class Alignment:
    """A rigid transform, and the scores of its edge agreement."""

    matrix: Array
    """The 4x4 matrix from LPS positions in the fixed image to those in the moving image."""
    score: float
    """The agreement of the edges inside the brain: 0 is chance, 1 is perfect."""
    mean_shifted_score: float
    best_shifted_score: float
    """`mean_shifted_score` and this are the mean and maximum of the scores at shifts of 4 mm along each axis."""

    @property
    def is_certain(self) -> bool:
        return self.score >= max(0.25, self.best_shifted_score)

    @property
    def is_misaligned(self) -> bool:
        """Whether the score is near chance, or clearly higher at a shifted position."""
        return self.score < max(0.1, self.best_shifted_score / 1.3)

    @property
    def is_ambiguous(self) -> bool:
        """Whether the score is low and insensitive to shifts, as between two patients. A poor scan has a peak."""
        return self.score < 0.25 and self.mean_shifted_score > 0.76 * self.score


@dataclass(frozen=True, eq=False)
class FixedImage:
    """The registration target, with the data that is precomputed once for all moving images."""

    levels: tuple[tuple[Volume, Volume], ...]
    """The image and the metric mask of each pyramid level."""
    edges: Array
    inner_brain: Volume
    brain_points: Array
    head_centre: Array

    @classmethod
    def from_image(cls, image: Volume, brain: Volume) -> Self:
        """Precompute the pyramid and the edges of `image` within the mask `brain`."""
        grid = brain.grid.with_spacing(_EDGE_SPACING_MM)
        inside = resample(brain, grid).array > 0.5
        distance_mm = Volume(ndimage.distance_transform_edt(~inside, _EDGE_SPACING_MM).astype(np.float32) + 1, grid)
        levels = []
        for level in _LEVELS:
            coarse = _clip_intensities(coarsen_volume(image, level.spacing_mm))
            distance = resample(distance_mm, coarse.grid).array
            levels.append((coarse, coarse.with_array((distance > 0.9) & (distance <= level.margin_mm + 1))))
        # The brain surface is excluded from the score, because it agrees between any two heads.
        inner = Volume(ndimage.binary_erosion(inside, iterations=3), grid)
        edges = _compute_gradients(resample(coarsen_volume(image, _EDGE_SPACING_MM), grid))[inner.array]
        brain_points = sample_points(Volume(inside, grid), 20000)
        return cls(tuple(levels), edges, inner, brain_points, _find_head_centre(levels[0][0]))


def register_image(fixed: FixedImage, moving: Volume) -> Alignment:
    """Return the best rigid alignment of `moving` with `fixed`. The result is deterministic.

    Further initial matrices are tried unless the first alignment `is_certain`.
    """
    pyramid = [_clip_intensities(coarsen_volume(moving, level.spacing_mm)) for level in _LEVELS]
    attempts = []
    for initial_matrices in _generate_initial_matrices(fixed, pyramid[0]):
        results = (_optimise_level(fixed, pyramid, 0, initial) for initial in initial_matrices)
        matrix = min(results, key=lambda result: result[1])[0]
        for index in range(1, len(_LEVELS)):
            matrix = _optimise_level(fixed, pyramid, index, matrix)[0]
        attempts.append(assess_alignment(fixed, moving, matrix))
        if attempts[-1].is_certain:
            break
    return max(attempts, key=lambda attempt: attempt.score)


def assess_alignment(fixed: FixedImage, moving: Volume, matrix: Array = IDENTITY) -> Alignment:
    """Score `matrix` as an alignment of `moving` with `fixed`.

    The score compares edge directions, which the optimiser does not use and which all weightings share.
    """
    grid, voxels = fixed.inner_brain.grid, np.argwhere(fixed.inner_brain.array)
    edges = _compute_gradients(resample(coarsen_volume(moving, _EDGE_SPACING_MM), grid, matrix))
    valid = is_inside(moving.grid, transform_points(matrix, grid.to_patient(voxels))) & edges[*voxels.T].any(axis=1)
    if valid.sum() < 1000:
        return Alignment(matrix, 0.0, 0.0, 0.0)
    fixed_edges, voxels = _normalise_gradients(fixed.edges[valid][::3]), voxels[valid][::3]
    score, *shifted = (_score_edges(fixed_edges, _normalise_gradients(edges[*(voxels + shift).T])) for shift in _SHIFTS)
    return Alignment(matrix, score, float(np.mean(shifted)), max(shifted))


def _score_edges(first: Array, second: Array) -> float:
    observed = np.mean(np.sum(first * second, axis=1) ** 2)
    chance = np.sum((first.T @ first) * (second.T @ second)) / len(first) ** 2
    maximum = np.mean(np.sum(first**2, axis=1) * np.sum(second**2, axis=1))
    return float((observed - chance) / max(maximum - chance, 1e-9))


def _compute_gradients(image: Volume) -> Array:
    return np.stack(np.gradient(ndimage.gaussian_filter(image.array, 0.7)), axis=-1)


def _normalise_gradients(gradients: Array) -> Array:
    """Scale `gradients` so that strong edges approach unit length and noise remains small."""
    squared = np.sum(gradients.astype(np.float64) ** 2, axis=1, keepdims=True)
    return np.asarray(gradients / np.sqrt(squared + np.median(squared) + 1e-30))


def _clip_intensities(image: Volume) -> Volume:
    """Clip the outliers of `image`, which would compress all tissue into one histogram bin."""
    low, high = np.quantile(image.array[:, ::2, ::2], [0.002, 0.998])
    return image.with_array(np.clip(image.array, low, high).astype(np.float32))


def _find_head_centre(image: Volume) -> Array:
    """Return the centroid of the top 11 cm of the head in `image`, which is independent of the neck coverage."""
    low, high = image.array.min(), image.array.max()
    points = image.grid.to_patient(np.argwhere(image.array >= low + 0.12 * (high - low)))
    return np.asarray(points[points[:, 2] > np.quantile(points[:, 2], 0.995) - 110].mean(axis=0))


def _generate_initial_matrices(fixed: FixedImage, moving: Volume) -> Iterator[list[Array]]:
    """Yield batches of initial matrices. Scanner coordinates are usually close, unless the patient was repositioned."""
    centre = _find_head_centre(moving)

    def get_matrix(angles: tuple[float, ...], shift_mm: float = 0) -> Array:
        rotation = np.reshape(sitk.Euler3DTransform((0, 0, 0), *angles).GetMatrix(), (3, 3))
        return compose_matrix(rotation, centre + np.array([0, 0, shift_mm]) - rotation @ fixed.head_centre)

    yield [IDENTITY, get_matrix((0, 0, 0))]
    rotations = [tuple(angles) for angles in np.vstack([np.eye(3), -np.eye(3)]) * np.radians(22)]
    yield [get_matrix(angles) for angles in rotations] + [get_matrix((0, 0, 0), shift_mm) for shift_mm in (-20, 20)]


def _optimise_level(fixed: FixedImage, pyramid: list[Volume], index: int, initial: Array) -> tuple[Array, float]:
    """Return the matrix optimised from `initial` at pyramid level `index`, and its negated mutual information."""
    level, (image, region) = _LEVELS[index], fixed.levels[index]
    centre = fixed.brain_points.mean(axis=0)
    transform = sitk.Euler3DTransform()
    transform.SetCenter(centre.tolist())
    transform.SetMatrix(initial[:3, :3].ravel().tolist(), 1e-6)
    transform.SetTranslation((transform_points(initial, centre) - centre).tolist())

    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfWorkUnits(1)  # multithreaded sums are not reproducible
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricFixedMask(to_itk(region))
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1.0, level.sample_count / (int(region.array.sum()) + 1)), seed=1)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(
        level.first_step_mm, level.last_step_mm, 80, relaxationFactor=0.6, gradientMagnitudeTolerance=1e-12
    )
    method.SetOptimizerScales([_ROTATION_RADIUS_MM**2] * 3 + [1] * 3)
    method.SetInitialTransform(transform, inPlace=True)
    try:
        method.Execute(to_itk(image), to_itk(pyramid[index]))
    except RuntimeError:  # the images do not overlap, or one is constant
        return initial, np.inf
    rotation = np.reshape(transform.GetMatrix(), (3, 3))
    return compose_matrix(rotation, centre + transform.GetTranslation() - rotation @ centre), method.GetMetricValue()
