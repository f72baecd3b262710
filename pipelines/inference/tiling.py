"""Sliding-window prediction with nnU-Net's tiles, weights and mirrors, summed in float32."""

import math
from collections.abc import Sequence
from itertools import combinations, product

import numpy as np
import torch

from pipelines.errors import TryAgainError
from pipelines.inference.runners import Runner


def predict_tiled(
    channels: torch.Tensor, runner: Runner, patch_size: Sequence[int], mirror_axes: Sequence[int], *, softmax: bool
) -> torch.Tensor:
    """Return the logits of `runner` for `channels`, averaged over tiles of `patch_size` and flips of `mirror_axes`.

    With `softmax`, probabilities are averaged instead. `runner.batch_size` is halved whenever GPU memory runs out.
    """
    shape = channels.shape[1:]
    padded_shape = [max(size, patch) for size, patch in zip(shape, patch_size, strict=True)]
    image_box = _create_box([(padded - size) // 2 for padded, size in zip(padded_shape, shape, strict=True)], shape)
    padded = torch.zeros((len(channels), *padded_shape), device=runner.device)
    padded[image_box] = channels
    flips = [[axis + 1 for axis in axes] for count in range(4) for axes in combinations(mirror_axes, count)]
    corners = product(*map(_compute_tile_starts, padded_shape, patch_size, strict=True))
    tiles = [_create_box(corner, patch_size) for corner in corners]
    passes, weights = list(product(tiles, flips)), _compute_tile_weights(patch_size).to(runner.device)
    total, total_weight = torch.zeros(()), torch.zeros_like(padded[:1])
    with runner.open_session() as forward:
        while batch := passes[: runner.batch_size]:
            try:
                outputs = forward(_stack_tiles([_flip_tile(padded[tile], flip) for tile, flip in batch]))
            except torch.OutOfMemoryError as error:
                if runner.batch_size == 1:
                    raise TryAgainError("One tile does not fit in GPU memory. Free some, or use the CPU.") from error
                runner.batch_size //= 2
                continue
            if not total.ndim:
                total = torch.zeros((outputs.shape[1], *padded_shape), device=runner.device)
            for (tile, flip), output in zip(batch, outputs, strict=True):
                total[tile].addcmul_(_flip_tile(output.softmax(0) if softmax else output, flip), weights)
                total_weight[tile] += weights
            del passes[: len(batch)], outputs
    return total[image_box] / total_weight[image_box]


def _flip_tile(tile: torch.Tensor, axes: list[int]) -> torch.Tensor:
    """Flip `tile` along `axes`. `Tensor.flip` copies even for no axes, and memory use peaks here."""
    return tile.flip(axes) if axes else tile


def _stack_tiles(tiles: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(tiles) if len(tiles) > 1 else tiles[0][None]


def _create_box(starts: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return slice(None), *(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _compute_tile_starts(size: int, patch: int) -> list[int]:
    """Return evenly spaced start indices of tiles that overlap by at least half of `patch`."""
    count = math.ceil((size - patch) / (patch / 2)) + 1
    return [round(start) for start in np.linspace(0, size - patch, count)]


def _compute_tile_weights(patch_size: Sequence[int]) -> torch.Tensor:
    z, y, x = (torch.exp(-0.5 * ((torch.arange(size) - size // 2) / (size / 8)) ** 2) for size in patch_size)
    return z[:, None, None] * y[:, None] * x
