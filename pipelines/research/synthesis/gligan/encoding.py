"""Conversion of images and labels to and from the networks' representation."""

import numpy as np
import torch

from pipelines.imaging.volume import Array
from pipelines.vocabulary import Label

CROP_SIZE_MM = 96
# Tumour core, whole tumour, enhancing tumour and cavity.
_REGIONS = ((Label.CE, Label.CORE), (Label.CE, Label.CORE, Label.NE), (Label.CE,), (Label.CAVITY,))
# These z-scores become -1 and 1. The paper scales each crop by its extremes, which a healthy crop does not share.
_MIN_Z, _MAX_Z = -4, 8


def count_regions(sequence_count: int) -> int:
    """Return the number of region channels for `sequence_count` sequences. A single T1Gd has one, the GTV."""
    return 1 if sequence_count == 1 else len(_REGIONS)


def encode_regions(labels: Array, region_count: int) -> torch.Tensor:
    """Return the masks of the first `region_count` regions of `labels` as float channels."""
    return torch.from_numpy(np.stack([np.isin(labels, region) for region in _REGIONS[:region_count]])).float()


def decode_regions(regions: torch.Tensor) -> Array:
    """Return the label map for the channels in `regions`, thresholded at 0.5."""
    labels, masks = np.zeros(regions.shape[1:], np.uint8), (regions > 0.5).cpu().numpy()
    order = [(0, Label.CE)] if len(masks) == 1 else [(1, Label.NE), (0, Label.CORE), (2, Label.CE), (3, Label.CAVITY)]
    for index, label in order:
        labels[masks[index]] = label
    return labels


def encode_intensities(z_scores: Array) -> torch.Tensor:
    """Clip `z_scores` and scale them to the range from -1 to 1."""
    return torch.from_numpy(2 * (z_scores.astype(np.float32).clip(_MIN_Z, _MAX_Z) - _MIN_Z) / (_MAX_Z - _MIN_Z) - 1)


def decode_intensities(values: torch.Tensor) -> Array:
    """Convert `values` in the range from -1 to 1 back to z-scores."""
    return np.asarray((values.cpu().numpy() + 1) / 2 * (_MAX_Z - _MIN_Z) + _MIN_Z)


def sample_noise_mask(
    lesion: Array, brain_mask: Array, centre: Array, size_mm: float, rng: np.random.Generator
) -> Array:
    """Return the voxels to replace with noise: all of `lesion`, and random voxels of `brain_mask`.

    The probability falls with the distance from `centre`, more slowly for a larger `size_mm`.
    """
    base = np.interp(size_mm, (28, CROP_SIZE_MM), (1.3, 1.1))
    distance_mm = np.linalg.norm(np.moveaxis(np.indices(lesion.shape, np.float32), 0, -1) - centre, axis=-1)
    return np.asarray(lesion | (brain_mask & (rng.random(lesion.shape) < 83 / (base**distance_mm + 82))))


def apply_noise(images: torch.Tensor, mask: Array, rng: np.random.Generator) -> torch.Tensor:
    """Return `images` with the voxels of `mask` replaced by Gaussian noise in the range from -1 to 1."""
    noise = torch.from_numpy(rng.standard_normal(images.shape, np.float32) / 3).clamp(-1, 1)
    return torch.where(torch.from_numpy(mask), noise, images)
