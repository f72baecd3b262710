"""Training cases as the tensors and statistics that patch sampling needs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from scipy.ndimage import maximum_filter, uniform_filter

from pipelines.imaging.volume import Array
from pipelines.inference.normalisation import normalise_by_median
from pipelines.inference.preprocessing import crop_to_nonzero
from pipelines.research.cases import Case
from pipelines.research.synthesis.arrays import TissueIntensities
from pipelines.vocabulary import Label, Role

BACKGROUND = 0
_POINT_COUNT, _MIN_VOXEL_COUNT = 512, 20


@dataclass(frozen=True, eq=False)
class PatchSource:
    """One training case, cropped to the brain and normalised."""

    roles: tuple[Role, ...]
    voxels: torch.Tensor
    """The images in units of their median, then the brain mask, then the labels. float16 halves the memory use."""
    tissues: TissueIntensities
    points: dict[int, Array]
    """Voxel indices sampled from each label that the case has, background included."""
    hard_negatives: list[Array]
    """Groups of voxel indices that resemble tumour or CE, and are not."""

    @classmethod
    def from_case(cls, case: Case) -> Self:
        """Crop and normalise `case`, and sample its candidate patch centres."""
        cropped = crop_to_nonzero([image.array for image in case.images.values()])
        images = [normalise_by_median(image, cropped.mask) + cropped.mask for image in cropped.images]
        labels = case.labels.array[cropped.box] * cropped.mask
        points = {
            int(label): _sample_points(mask)
            for label in (BACKGROUND, *Label)
            if np.count_nonzero(mask := (labels == label) & cropped.mask) > _MIN_VOXEL_COUNT
        }
        is_healthy = cropped.mask & ~maximum_filter(labels > 0, 7)
        masks = [
            _find_brightest_voxels(image, is_healthy)
            for role, image in zip(case.images, images, strict=True)
            if role in (Role.T1C, Role.FLAIR)
        ]
        return cls(
            tuple(case.images),
            torch.from_numpy(np.stack([*images, cropped.mask, labels], dtype=np.float16)),
            TissueIntensities.from_images(dict(zip(case.images, images, strict=True)), labels, cropped.mask),
            points,
            [_sample_points(mask) for mask in masks if np.count_nonzero(mask) > _MIN_VOXEL_COUNT],
        )

    @property
    def shape(self) -> Array:
        return np.array(self.voxels.shape[1:])

    def store_voxels(self, device: torch.device, path: Path) -> Self:
        """Move the voxels to `device` if it is a GPU with over half its memory free, else memory-map `path`."""
        if device.type == "cuda" and 2 * (memory := torch.cuda.mem_get_info(device))[0] > memory[1]:
            return replace(self, voxels=self.voxels.to(device))
        torch.save(self.voxels, path)
        return replace(self, voxels=torch.load(path, mmap=True, weights_only=True))


def _sample_points(mask: Array) -> Array:
    indices = np.random.default_rng(0).choice(np.flatnonzero(mask), _POINT_COUNT)
    return np.column_stack(np.unravel_index(indices, mask.shape))


def _find_brightest_voxels(image: Array, is_healthy: Array) -> Array:
    """Find vessels and choroid plexus in a T1Gd `image`, and limbic cortex and ventricular caps in a FLAIR."""
    smoothed = uniform_filter(image, 5)
    return np.asarray(is_healthy & (smoothed > np.quantile(smoothed[is_healthy][::7], 0.95)))
