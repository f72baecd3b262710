"""Checks of each CE lesion on the pixels: it must enhance against the T1, and lie inside the skull.

Intensities are relative to the median of the brain around the lesion, which cancels the coil's bias field.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from pipelines.imaging.volume import Array, Volume
from pipelines.measurement.lesions import LesionComponent, find_components
from pipelines.quality.enhancement import T1Pair
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.vocabulary import MIN_LESION_ML, Label, Role

_MAX_POINT_COUNT, _NEIGHBOURHOOD_MM = 4000, 30
# A point is bright before contrast from this T1 intensity, unless contrast raises it by the ratio, or doubles its
# excess over the brain.
_BRIGHT_T1, _MIN_BRIGHT_RATIO = 1.15, 1.25
_MIN_GAIN = 0.1
# Fractions of a lesion's points.
_MIN_ENHANCING_FRACTION, _MAX_BRIGHT_FRACTION, _MIN_BEHIND_BONE_FRACTION = 0.25, 0.3, 0.6
# Cortical bone is dark in every sequence. The inner table lies within `_RAY_LENGTH_MM` of the marrow.
_MAX_BONE_INTENSITY, _MIN_BRAIN_INTENSITY, _RAY_LENGTH_MM = 0.7, 0.8, 10
_MAX_LEAK_MM = 10
_REVIEW_ML = 0.5


@dataclass(frozen=True)
class LesionFault:
    """A CE lesion that failed a check."""

    lesion: LesionComponent
    finding: QualityFinding
    is_excluded: bool
    """The lesion is no tumour, and its voxels become background."""


@dataclass(frozen=True, eq=False)
class LesionChecker:
    """Checks CE lesions against an exam's images. All volumes share one grid with voxels of 1 mm."""

    images: Mapping[Role, Volume]
    """The images before skull stripping, unless they were given stripped."""
    brain_mask: Volume
    t1_pair: T1Pair | None
    """None if there is no T1, or it may have contrast too."""

    def find_faults(self, labels: Volume) -> Iterator[LesionFault]:
        """Yield a fault for each CE lesion in `labels` that fails a check. `labels` may be on any grid.

        Resampling can enlarge a component to `MIN_LESION_ML`, so those from half that volume are checked too.
        """
        for lesion in find_components(labels, Label.CE):
            if lesion.volume_ml >= MIN_LESION_ML / 2 and (fault := self._check_lesion(lesion)):
                yield fault

    def _check_lesion(self, lesion: LesionComponent) -> LesionFault | None:
        indices = self.brain_mask.grid.to_index(lesion.points[:: 1 + len(lesion.points) // _MAX_POINT_COUNT])
        is_behind_bone = self._measure_fraction_behind_bone(indices) >= _MIN_BEHIND_BONE_FRACTION
        if is_behind_bone and Role.T2 in self.images:
            return _exclude_lesion(lesion, FindingCode.LESION_IN_SKULL, "lies in the skull")
        fault = self._check_enhancement(lesion, indices)
        if is_behind_bone and not fault:  # CSF is as dark as bone in all but the T2
            return _flag_lesion(lesion, FindingCode.LESION_IN_SKULL, "may lie in the skull, which only a T2 would show")
        return fault

    def _check_enhancement(self, lesion: LesionComponent, indices: Array) -> LesionFault | None:
        if self.t1_pair is None:
            return None
        t1, t1c = (self._sample_image(image, indices) for image in (self.t1_pair.t1, self.t1_pair.t1c))
        is_bright = (t1 >= _BRIGHT_T1) & (t1c < np.minimum(_MIN_BRIGHT_RATIO * t1, 2 * t1 - 1))
        is_enhancing = np.mean(~is_bright & (t1c - t1 > _MIN_GAIN)) >= _MIN_ENHANCING_FRACTION
        bright_fraction, code = float(is_bright.mean()), FindingCode.LESION_NOT_ENHANCING
        if not is_enhancing and bright_fraction > 0.5:
            return _exclude_lesion(lesion, code, "is bright before contrast too")
        if not is_enhancing:  # a large lesion can enhance faintly, so a reader decides
            report_lesion = _exclude_lesion if lesion.volume_ml < _REVIEW_ML else _flag_lesion
            return report_lesion(lesion, code, "does not enhance against the T1")
        if bright_fraction > _MAX_BRIGHT_FRACTION and bright_fraction * lesion.volume_ml >= _REVIEW_ML:
            return _flag_lesion(lesion, code, f"may hold blood: {bright_fraction:.0%} is bright before contrast too")
        return None

    def _measure_fraction_behind_bone(self, indices: Array) -> float:
        """Return the fraction of `indices` from which a ray into the brain crosses a thin layer of bone."""
        if np.median(ndimage.map_coordinates(self._depth_mm, indices.T / 2, order=1)) > _MAX_LEAK_MM:
            return 0
        inward = np.column_stack([ndimage.map_coordinates(axis, indices.T / 2, order=1) for axis in self._gradient])
        inward /= np.linalg.norm(inward, axis=1, keepdims=True).clip(1e-6)
        rays = indices + np.arange(1, _RAY_LENGTH_MM + 1)[:, None, None] * inward
        profiles = {role: self._sample_image(image, rays) for role, image in self.images.items()}
        is_past_bone = np.maximum.accumulate(np.max(list(profiles.values()), axis=0) < _MAX_BONE_INTENSITY)
        return float(np.mean((is_past_bone & (profiles[Role.T1C] > _MIN_BRAIN_INTENSITY)).any(axis=0)))

    @cached_property
    def _depth_mm(self) -> Array:
        """The distance to the outside of the brain mask, at every second voxel."""
        padded = np.pad(self.brain_mask.array[::2, ::2, ::2], 1)
        return np.asarray(ndimage.distance_transform_edt(padded, 2)[1:-1, 1:-1, 1:-1])

    @cached_property
    def _gradient(self) -> tuple[Array, ...]:
        """The gradient of the smoothed `_depth_mm`, which points into the brain."""
        return tuple(np.gradient(ndimage.gaussian_filter(self._depth_mm, 3)))

    def _sample_image(self, image: Volume, indices: Array) -> Array:
        """Return the relative intensities at `indices`, whose last axis holds the coordinates."""
        points = indices.reshape(-1, 3)
        starts, stops = (points.min(axis=0) - _NEIGHBOURHOOD_MM).clip(0), points.max(axis=0) + _NEIGHBOURHOOD_MM
        box = tuple(slice(int(start), int(stop), 3) for start, stop in zip(starts, stops, strict=True))
        neighbours = image.array[box][self.brain_mask.array[box]].astype(np.float32)
        zero_level = float(neighbours.min(initial=0))  # a prepared image may hold z-scores
        values = ndimage.map_coordinates(image.array, np.moveaxis(indices, -1, 0), np.float32, order=1)
        return np.asarray((values - zero_level) / max(np.median(neighbours) - zero_level, 1e-30))


def _flag_lesion(lesion: LesionComponent, code: FindingCode, cause: str) -> LesionFault:
    message = f"A CE lesion of {lesion.volume_ml:.2f} mL {cause}."
    return LesionFault(lesion, QualityFinding(code, _get_severity(lesion), message), is_excluded=False)


def _exclude_lesion(lesion: LesionComponent, code: FindingCode, cause: str) -> LesionFault:
    message = f"A region of {lesion.volume_ml:.2f} mL that the model labelled as CE {cause}, and is not counted."
    return LesionFault(lesion, QualityFinding(code, _get_severity(lesion), message), is_excluded=True)


def _get_severity(lesion: LesionComponent) -> Severity:
    return Severity.REVIEW if lesion.volume_ml >= _REVIEW_ML else Severity.INFO
