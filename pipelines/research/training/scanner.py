"""Simulated acquisition of a patch: contrast, bias fields, slice profiles, noise and missing sequences."""

import math

import torch

from pipelines.research.synthesis.arrays import Patch
from pipelines.research.synthesis.space import VoxelSpace, apply_matrices, blur_volume, get_blur_matrix, get_indices
from pipelines.vocabulary import SEQUENCES, Role

MINIMAL_CHANNELS = ((Role.T1C, Role.FLAIR), (Role.T1C, Role.T2))
"""Every simulated exam keeps one of these subsets of its sequences."""
_MISSING_ROLES = ((Role.T1,), (Role.T2,), (Role.T1, Role.T2), (Role.FLAIR,), (Role.T1, Role.FLAIR))
_MISSING_PROBABILITIES = (0.2, 0.2, 0.32, 0.14, 0.14)


def simulate_exam(patch: Patch, *, is_coarse: bool) -> torch.Tensor:
    """Return the network's input for `patch`, normalised as by `normalise_by_median`. A missing sequence is 0.

    With `is_coarse`, most exams have thick slices in every sequence. Without it, the T1Gd keeps its resolution.
    """
    space, rng = patch.space, patch.space.rng
    is_2d, has_2d_series = is_coarse and rng.random() < 0.72, rng.random() < (0.6 if is_coarse else 0.25)
    exam_axis, exam_spacing_mm = rng.choice([0] * 8 + [1, 2]), rng.uniform(3, 7.5)
    is_misaligned = rng.random() < (0.35 if is_coarse else 0.12)
    missing_roles = _sample_missing_roles(patch, 0.36 if is_coarse else 0.14)
    coil_bias = space.generate_noise(70) * rng.uniform(0, 0.09)
    channels = []
    for role, image in patch.images.items():
        if role in missing_roles:
            channels.append(torch.zeros_like(image))
            continue
        shifts_mm = rng.normal(0, 0.7, 3) * (is_misaligned and role is not Role.T1C)
        sigma_mm = round(rng.uniform(0.3, 0.9), 1) if rng.random() < (0.35 if is_coarse else 0.12) else 0
        matrices = [
            _build_shift_matrix(size, float(shift_mm), sigma_mm, space.device)
            for size, shift_mm in zip(space.shape, shifts_mm, strict=True)
        ]
        if is_2d or (has_2d_series and role is not Role.T1C and rng.random() < 0.75):
            axis, spacing_mm = (
                (rng.integers(3), rng.uniform(2.5, 7.5)) if rng.random() < 0.2 else (exam_axis, exam_spacing_mm)
            )
            thickness_mm = spacing_mm * min(rng.uniform(0.7, 1.25), 1)
            first_mm = rng.uniform(0, spacing_mm)
            slicing = build_slicing_matrix(space.shape[axis], spacing_mm, thickness_mm, first_mm, space.device)
            matrices[axis] = slicing @ matrices[axis]
        acquired = _add_artefacts(apply_matrices(_vary_contrast(image, role, coil_bias, space), matrices), space)
        contrast = math.exp(rng.normal(0, 0.1))
        channels.append((acquired - (1 + rng.normal(0, 0.02))) * contrast)
    return torch.stack(channels) * patch.brain_mask


def build_slicing_matrix(
    size: int, spacing_mm: float, thickness_mm: float, first_mm: float, device: torch.device
) -> torch.Tensor:
    """Return the matrix that averages `size` voxels of 1 mm into slices, and interpolates those back linearly."""
    indices = get_indices(size, device)
    centres = get_indices(math.ceil(size / spacing_mm) + 3, device) * spacing_mm + (first_mm - spacing_mm)
    profiles = (thickness_mm / 2 + 0.5 - (indices - centres.clamp(0, size - 1)[:, None]).abs()).clamp_(0, 1)
    interpolation = (1 - (indices[:, None] - centres).abs() / spacing_mm).clamp_(min=0)
    return interpolation @ (profiles / profiles.sum(1, keepdim=True))


def _build_shift_matrix(size: int, shift_mm: float, sigma_mm: float, device: torch.device) -> torch.Tensor:
    indices, blur = get_indices(size, device), get_blur_matrix(size, sigma_mm, device)
    if shift_mm == 0:
        return blur
    return (1 - ((indices + shift_mm).clamp_(0, size - 1)[:, None] - indices).abs_()).clamp_(min=0) @ blur


def _sample_missing_roles(patch: Patch, probability: float) -> set[Role]:
    rng = patch.space.rng
    if tuple(patch.images) != SEQUENCES or rng.random() >= probability:
        return set()
    roles = set(_MISSING_ROLES[rng.choice(len(_MISSING_ROLES), p=_MISSING_PROBABILITIES)])
    return roles - {Role.T1} if patch.has_blood else roles


def _vary_contrast(image: torch.Tensor, role: Role, coil_bias: torch.Tensor, space: VoxelSpace) -> torch.Tensor:
    """Randomise the contrast of `image`, which is in units of its median. Every step roughly preserves the median."""
    rng, image = space.rng, image.clamp(min=0.01)
    if role is Role.T1C and rng.random() < 0.35:  # contrast dose and delay
        image.add_((image - 1.15).clamp_(min=0), alpha=rng.uniform(-0.5, 0.6))
    if rng.random() < 0.4:
        image.pow_(math.exp(rng.uniform(-0.35, 0.35)))
    if rng.random() < 0.65:
        image.mul_(coil_bias.add(space.generate_noise(rng.uniform(25, 70)), alpha=rng.uniform(0, 0.07)).exp_())
    if rng.random() < 0.5:
        image.add_(space.generate_white_noise(), alpha=rng.uniform(0, 0.05))
    return image


def _add_artefacts(image: torch.Tensor, space: VoxelSpace) -> torch.Tensor:
    rng = space.rng
    if rng.random() < 0.15:  # edge enhancement
        image.add_(image - blur_volume(image, 1), alpha=rng.uniform(0.2, 1))
    if rng.random() < 0.2:
        image.add_(space.generate_noise(rng.uniform(1, 1.6)), alpha=rng.uniform(0, 0.07))
    return image
