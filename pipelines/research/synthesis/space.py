"""Filters and random fields on a grid of 1 mm voxels. Filters are matrix products, and none synchronises a GPU."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from pipelines.imaging.volume import Array


class VoxelSpace:
    """A voxel grid on `device`, whose points are voxel indices. All random values derive from `rng`."""

    def __init__(self, shape: Sequence[int], device: torch.device, rng: np.random.Generator) -> None:
        self.shape, self.device, self.rng = tuple(shape), device, rng
        self._generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))

    def generate_white_noise(self, shape: Sequence[int] | None = None) -> torch.Tensor:
        """Return standard normal noise of `shape` (default: that of the grid)."""
        return torch.randn(tuple(shape or self.shape), device=self.device, generator=self._generator)

    def generate_noise(self, wavelength_mm: float) -> torch.Tensor:
        """Return a Gaussian random field with unit variance that is smooth on the scale of `wavelength_mm`."""
        matrices = [_get_noise_matrix(size, round(wavelength_mm * 2) / 2, self.device) for size in self.shape]
        return apply_matrices(self.generate_white_noise([matrix.shape[1] for matrix in matrices]), matrices)

    def generate_blob(self, centre: Array, radius_mm: float) -> torch.Tensor:
        """Return the mask of a random ellipsoid of about `radius_mm` at `centre`, with an irregular surface."""
        matrix = np.diag(np.exp(self.rng.normal(0, 0.25, 3))) @ Rotation.random(rng=self.rng).as_matrix()
        roughness = self.generate_noise(self.rng.uniform(7, 18)) * self.rng.uniform(0.05, 0.25)
        return self.compute_radius(centre, matrix) < radius_mm * (1 + roughness)

    def project_indices(self, weights: Array, offset: float) -> torch.Tensor:
        """Return `weights @ index + offset` for every voxel index."""
        z, y, x = (
            get_indices(size, self.device) * float(weight) for size, weight in zip(self.shape, weights, strict=True)
        )
        return (z[:, None, None] + float(offset)) + y[:, None] + x

    def compute_radius(self, centre: Array, matrix: Array | None = None) -> torch.Tensor:
        """Return the norm of `matrix @ (index - centre)` for every voxel index."""
        z, y, x = (self.project_indices(row, -float(row @ centre)) for row in (np.eye(3) if matrix is None else matrix))
        return z.square_().addcmul_(y, y).addcmul_(x, x).sqrt_()


def apply_matrices(volume: torch.Tensor, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    """Apply one of `matrices` along each of the three axes of `volume`."""
    z, y, x = matrices
    return (z @ (y @ (volume @ x.T)).flatten(1)).view(len(z), len(y), len(x))


def blur_volume(volume: torch.Tensor, sigma_mm: float) -> torch.Tensor:
    """Return `volume` filtered with a Gaussian of `sigma_mm`."""
    matrices = [get_blur_matrix(size, round(sigma_mm, 1), volume.device) for size in volume.shape]
    return apply_matrices(volume.float(), matrices)


def compute_signed_distance(mask: torch.Tensor) -> torch.Tensor:
    """Approximate the distance to the surface of `mask` in mm, positive inside. It saturates near 7 mm."""
    return blur_volume(mask, 2).mul_(2).sub_(1).clamp_(-0.9995, 0.9995).erfinv_().mul_(2 * math.sqrt(2))


@cache
def get_indices(size: int, device: torch.device) -> torch.Tensor:
    """Return the cached float tensor of 0 to `size` - 1 on `device`."""
    return torch.arange(size, dtype=torch.float32, device=device)


@cache
def get_blur_matrix(size: int, sigma_mm: float, device: torch.device) -> torch.Tensor:
    """Return the cached matrix that applies a Gaussian of `sigma_mm` along an axis of `size` voxels."""
    indices = get_indices(size, device)
    weights = _evaluate_gaussian(indices[:, None] - indices, max(sigma_mm, 0.01))
    return weights / weights.sum(1, keepdim=True)


@cache
def _get_noise_matrix(size: int, wavelength_mm: float, device: torch.device) -> torch.Tensor:
    knots = torch.arange(-wavelength_mm, size + wavelength_mm, wavelength_mm, device=device)
    weights = _evaluate_gaussian(get_indices(size, device)[:, None] - knots, 0.65 * wavelength_mm)
    return weights / weights.square().sum(1, keepdim=True).sqrt()


def _evaluate_gaussian(offsets: torch.Tensor, sigma: float) -> torch.Tensor:
    """Truncate the Gaussian at 5 `sigma`, because subnormal values make matrix products slow on a CPU."""
    return torch.exp(-0.5 * (offsets / sigma) ** 2) * (offsets.abs() < 5 * sigma)
