"""The training loss. Class 0 is the background."""

from collections.abc import Sequence

import torch

_DEEP_SUPERVISION_WEIGHTS = (0.62, 0.22, 0.11, 0.05)
_SMOOTHING_VOXELS, _CONSISTENCY_WEIGHT, _SHARPENING = 300, 0.5, 3
_SPATIAL_AXES = (2, 3, 4)


def compute_loss(
    outputs: Sequence[torch.Tensor], classes: torch.Tensor, voxel_weights: torch.Tensor, *, is_paired: bool
) -> torch.Tensor:
    """Return the deep supervision loss of `outputs` against `classes`, plus a consistency term if `is_paired`.

    `outputs` holds logits at full resolution, then at each halved resolution. `voxel_weights` weights cross-entropy.
    """
    weights = _DEEP_SUPERVISION_WEIGHTS[: len(outputs)]
    total = _CONSISTENCY_WEIGHT * compute_volume_inconsistency(outputs[0]) if is_paired else outputs[0].new_zeros(())
    for level, (logits, weight) in enumerate(zip(outputs, weights, strict=False)):
        stride = 2**level
        samples = (slice(None), *[slice(stride // 2, None, stride)] * 3)
        smoothing = _SMOOTHING_VOXELS / stride**3
        loss = _compute_segmentation_loss(logits, classes[samples], voxel_weights[samples], smoothing)
        total = total + loss * (weight / sum(weights))
    return total


def compute_volume_inconsistency(logits: torch.Tensor) -> torch.Tensor:
    """Return the relative difference of the NE and CE volumes between the two halves of a paired batch.

    Only the coarse half gets a gradient. Sharpened probabilities approximate the voxel counts that are reported.
    """
    fine, coarse = (logits.float() * _SHARPENING).softmax(1)[:, 1:3].sum(_SPATIAL_AXES).chunk(2)
    return ((coarse - fine.detach()).abs() / ((coarse + fine).detach() + 2 * _SMOOTHING_VOXELS)).mean()


def _compute_segmentation_loss(
    logits: torch.Tensor, classes: torch.Tensor, voxel_weights: torch.Tensor, smoothing: float
) -> torch.Tensor:
    """Sum cross-entropy, batch Dice of all classes, and per-patch Dice of NE and CE, which upweights small lesions."""
    target = (classes[:, None] == torch.arange(logits.shape[1], device=logits.device).view(1, -1, 1, 1, 1)).float()
    log_probabilities = logits.float().log_softmax(1)
    probabilities = log_probabilities.exp()
    overlap, size = 2 * (probabilities * target).sum(_SPATIAL_AXES), (probabilities + target).sum(_SPATIAL_AXES)
    batch_dice = ((overlap.sum(0) + smoothing) / (size.sum(0) + smoothing))[1:]
    patch_dice = ((overlap + smoothing) / (size + smoothing))[:, 1:3]
    cross_entropy = -((log_probabilities * target).sum(1) * voxel_weights).mean()
    return 2 * cross_entropy + 0.5 * (1 - batch_dice.mean()) + 0.6 * (1 - patch_dice.mean())
