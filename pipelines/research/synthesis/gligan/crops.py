"""Crops around real tumours, which are GliGAN's training data."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool3d

from pipelines.imaging.volume import Array, get_bounding_box
from pipelines.research.cases import Case
from pipelines.research.synthesis.gligan import encoding


@dataclass(frozen=True, eq=False)
class TumourCrop:
    """A cube of 96 mm around a tumour."""

    z_score_images: Array
    labels: Array
    brain_mask: Array
    size_mm: int

    @classmethod
    def from_case(cls, case: Case) -> Self | None:
        """Return the crop around the tumour of `case`, or None if there is no tumour or it does not fit."""
        if not case.labels.array.any():
            return None
        box, half_size = get_bounding_box(case.labels.array > 0), encoding.CROP_SIZE_MM // 2
        centre = [(span.start + span.stop) // 2 for span in box]
        cube = tuple(slice(index, index + 2 * half_size) for index in centre)
        size_mm = max(span.stop - span.start for span in box)
        images = np.stack([np.pad(image, half_size)[cube] for image in case.z_score_images.values()], dtype=np.float16)
        labels, brain_mask = (np.pad(array, half_size)[cube].copy() for array in (case.labels.array, case.nonzero_mask))
        return cls(images, labels, brain_mask, size_mm) if size_mm <= encoding.CROP_SIZE_MM else None

    def sample_patch(self, size: int, region_count: int, rng: np.random.Generator) -> tuple[torch.Tensor, ...]:
        """Return the noised images, region masks and real images of a randomly mirrored cube of `size` voxels.

        A patch smaller than the crop is centred on a random tumour voxel.
        """
        centre = np.array(np.unravel_index(rng.choice(np.flatnonzero(self.labels)), self.labels.shape))
        corner = (centre - size // 2).clip(0, encoding.CROP_SIZE_MM - size)
        box = tuple(map(slice, corner, corner + size, strict=True))
        crop_centre = encoding.CROP_SIZE_MM / 2 - corner
        mask = encoding.sample_noise_mask(self.labels[box] > 0, self.brain_mask[box], crop_centre, self.size_mm, rng)
        images = encoding.encode_intensities(self.z_score_images[:, *box])
        flip_axes = (np.flatnonzero(rng.random(3) < 0.5) + 1).tolist()
        region_masks = encoding.encode_regions(self.labels[box], region_count)
        tensors = encoding.apply_noise(images, mask, rng), region_masks, images
        return tuple(tensor.flip(flip_axes) for tensor in tensors)

    def downsample_regions(self, size: int, region_count: int) -> torch.Tensor:
        """Return `region_count` region masks, pooled to `size` voxels per axis and scaled from -1 to 1."""
        return 2 * adaptive_avg_pool3d(encoding.encode_regions(self.labels, region_count), size) - 1
