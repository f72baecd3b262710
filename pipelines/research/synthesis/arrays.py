"""Aligned 1 mm images with their labels, which synthesis modifies in place."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage

from pipelines.imaging.volume import Array, Box
from pipelines.research.synthesis.space import VoxelSpace
from pipelines.vocabulary import Label, Role

# Signal of CSF relative to brain, by sign, and of oedema, in standard deviations of the healthy brain.
_FLUID_SIGNS = {Role.T1: -1, Role.T1C: -1, Role.T2: 1, Role.FLAIR: -1}
_DEFAULT_OEDEMA_SCORES = {Role.T1: -0.4, Role.T1C: -0.3, Role.T2: 1.2, Role.FLAIR: 2.0}
_MIN_OEDEMA_VOXELS = 500


@dataclass(frozen=True)
class TissueIntensities:
    """Typical intensities in one exam, in the units of its images."""

    brain: dict[Role, float]
    fluid: dict[Role, float]
    oedema: dict[Role, float]
    deviation: dict[Role, float]
    """The standard deviation of the healthy brain."""
    vessel: float
    """The intensity of vessels in the T1Gd."""

    @classmethod
    def from_images(cls, images: Mapping[Role, Array], labels: Array, brain_mask: Array) -> Self:
        """Measure the intensities of `images` within `brain_mask`. `labels` separates healthy tissue from oedema."""
        healthy_indices = np.flatnonzero(brain_mask & (labels == 0))[::7]
        oedema_indices = np.flatnonzero(labels == Label.NE)
        healthy = {role: image.take(healthy_indices).astype(np.float32) for role, image in images.items()}
        brain = {role: float(np.median(values)) for role, values in healthy.items()}
        deviation = {role: float(values.std()) + 1e-6 for role, values in healthy.items()}
        scores = [_FLUID_SIGNS[role] * (healthy[role] - brain[role]) / deviation[role] for role in images]
        fluid_score = np.min(scores, 0)
        is_fluid = fluid_score >= np.quantile(fluid_score, 0.98)
        oedema = {
            role: float(np.median(image.take(oedema_indices)))
            if len(oedema_indices) > _MIN_OEDEMA_VOXELS
            else brain[role] + _DEFAULT_OEDEMA_SCORES[role] * deviation[role]
            for role, image in images.items()
        }
        fluid = {role: float(np.median(values[is_fluid])) for role, values in healthy.items()}
        return cls(brain, fluid, oedema, deviation, float(np.quantile(healthy[Role.T1C], 0.997)))

    def get_fluid_level(self, role: Role, fraction: float | torch.Tensor) -> float | torch.Tensor:
        """Return the intensity in `role` at `fraction`: 0 is brain, 1 is CSF, and below 0 the contrast inverts."""
        return self.brain[role] + fraction * (self.fluid[role] - self.brain[role])

    def get_enhancement_level(self, strength: float | torch.Tensor) -> float | torch.Tensor:
        """Return the T1Gd intensity at `strength`, which is 0 for brain and 1 for vessels."""
        return self.brain[Role.T1C] + strength * (self.vessel - self.brain[Role.T1C])


@dataclass(eq=False)
class Patch:
    """The images, labels and brain mask of a region, as tensors on any device."""

    images: dict[Role, torch.Tensor]
    labels: torch.Tensor
    brain_mask: torch.Tensor
    tissues: TissueIntensities
    space: VoxelSpace
    has_blood: bool = False
    """Blood is bright in the T1Gd, and only the T1 distinguishes it from enhancement."""

    @property
    def core_mask(self) -> torch.Tensor:
        """The voxels that are labelled CE or CORE."""
        return (self.labels == Label.CE) | (self.labels == Label.CORE)

    def blend_image(self, role: Role, alpha: torch.Tensor, level: float | torch.Tensor) -> None:
        """Blend the image of `role` towards `level` with the voxel weights `alpha`."""
        self.images[role].addcmul_(alpha, level - self.images[role])


@dataclass(frozen=True, eq=False)
class ExamArrays:
    """The images, labels and brain mask of an exam, as NumPy arrays."""

    images: dict[Role, Array]
    labels: Array
    brain_mask: Array
    tissues: TissueIntensities

    def blend_lesion(self, labels: Array, images: Iterable[Array], box: Box) -> Array:
        """Blend a lesion's `labels` and `images`, one per role, into the brain within `box`.

        The blend weights fall to 0 within a few millimetres of the lesion, and are 0 on existing labels. The result is
        a full-size map of only the added labels.
        """
        lesion = labels > 0
        weights = np.clip(2.2 * ndimage.gaussian_filter(lesion.astype(np.float32), 1.5), lesion, 1)
        alpha = weights * (self.labels[box] == 0) * self.brain_mask[box]
        for target, image in zip(self.images.values(), images, strict=True):
            target[box] += alpha * (image - target[box])
        added = np.zeros_like(self.labels)
        added[box] = labels * self.brain_mask[box]
        self.labels[added > 0] = added[added > 0]
        return added

    def to_patch(self, rng: np.random.Generator) -> Patch:
        """Return a CPU patch that shares memory with these arrays and draws from `rng`."""
        images = {role: torch.from_numpy(image) for role, image in self.images.items()}
        space = VoxelSpace(self.labels.shape, torch.device("cpu"), rng)
        return Patch(images, torch.from_numpy(self.labels), torch.from_numpy(self.brain_mask), self.tissues, space)
