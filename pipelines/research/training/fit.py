"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pipelines.errors import GlionodeError
from pipelines.research.checkpoints import write_checkpoint
from pipelines.research.training.loss import compute_loss
from pipelines.research.training.optimiser import Muon
from pipelines.research.training.patches import Batch, sample_batch
from pipelines.research.training.sources import PatchSource
from pipelines.vocabulary import Label

# Reading the loss synchronises a GPU, so it is read less often there. A checkpoint is written with every tenth report.
_REPORT_INTERVAL_STEPS = {"cpu": 10, "cuda": 100}
_REPORTS_PER_CHECKPOINT = 10
# Fractions of the run. Batch norm is frozen at the end, and throughout a refinement, so that it matches inference.
_WARMUP_END, _DECAY_START, _FROZEN_NORM_START = 0.02, 0.3, 0.85
_WEIGHT_DECAY, _CAVITY_WEIGHT = 0.05, 3.0


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters for training one network."""

    classes: tuple[Label, ...]
    """The label of each network output after the background. Other labels count as background."""
    steps: int | None
    seconds: float | None
    """The run ends at whichever of `steps` and `seconds` comes first. At least one is set."""
    seed: int
    batches: tuple[Batch, ...]
    learning_rate: float
    surgery: bool
    is_refining: bool = False
    is_compiled: bool = False

    def get_progress(self, step: int, elapsed_seconds: float) -> float:
        """Return the completed fraction of the run, by `step` or by `elapsed_seconds`, whichever is larger."""
        return max(step / (self.steps or math.inf), elapsed_seconds / (self.seconds or math.inf))


def fit_network(
    network: torch.nn.Module,
    sources: list[PatchSource],
    recipe: Recipe,
    checkpoint: Path,
    device: torch.device,
    on_progress: Callable[[int, float, float], None],
) -> int:
    """Train `network`, resuming from `checkpoint` if it exists, and return the step count.

    `on_progress` gets the step count, the fraction of the run that is done, and the mean loss since its last call.
    """
    network.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    optimisers, step, elapsed_seconds = _create_optimisers(network), 0, 0.0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device, weights_only=True)
        network.load_state_dict(saved["network"])
        for optimiser, state in zip(optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)
        step, elapsed_seconds = saved["step"], saved["elapsed_seconds"]
    compute_batch_loss, parameters = _create_loss_function(network, recipe, device), list(network.parameters())
    report_interval, losses, start_time = _REPORT_INTERVAL_STEPS[device.type], [], None
    torch.backends.cudnn.benchmark = True
    while (progress := recipe.get_progress(step, elapsed_seconds)) < 1:
        if network.training != (updates_norm := progress < _FROZEN_NORM_START and not recipe.is_refining):
            network.train(updates_norm)
        # A batch depends on the seed and the step alone, so a resumed run gets the same batches.
        rng, batch = np.random.default_rng([recipe.seed, step]), recipe.batches[step % len(recipe.batches)]
        loss = compute_batch_loss(*sample_batch(sources, batch, device, rng, surgery=recipe.surgery), batch.is_paired)
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(parameters, 2)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = recipe.learning_rate * _get_learning_rate_factor(progress)
            optimiser.step()
            optimiser.zero_grad()
        losses.append(loss.detach())
        start_time = start_time or time.monotonic() - elapsed_seconds  # excludes the first step, which compiles
        step, elapsed_seconds = step + 1, time.monotonic() - start_time
        if step % report_interval == 0 or recipe.get_progress(step, elapsed_seconds) >= 1:
            if not math.isfinite(mean_loss := torch.stack(losses).mean().item()):
                raise GlionodeError(f"The loss is {mean_loss} at step {step}. Use a lower --learning-rate.")
            if step % (report_interval * _REPORTS_PER_CHECKPOINT) == 0:
                optimiser_states = [optimiser.state_dict() for optimiser in optimisers]
                state = {"network": network.state_dict(), "optimisers": optimiser_states}
                write_checkpoint(state | {"step": step, "elapsed_seconds": elapsed_seconds}, checkpoint)
            on_progress(step, min(recipe.get_progress(step, elapsed_seconds), 1), mean_loss)
            losses.clear()
    torch.backends.cudnn.benchmark = False
    network.eval()
    return step


def _create_loss_function(
    network: torch.nn.Module, recipe: Recipe, device: torch.device
) -> Callable[[torch.Tensor, torch.Tensor, bool], torch.Tensor]:
    class_indices = torch.zeros(max(Label) + 1, dtype=torch.uint8)
    class_indices[list(recipe.classes)] = torch.arange(len(recipe.classes), dtype=torch.uint8) + 1
    class_indices, uses_bfloat16 = class_indices.to(device), _supports_bfloat16(network, device)

    def compute_batch_loss(images: torch.Tensor, labels: torch.Tensor, is_paired: bool) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16):
            outputs = network(images.contiguous(memory_format=torch.channels_last_3d))
        voxel_weights = torch.where(labels == int(Label.CAVITY), _CAVITY_WEIGHT, 1.0)
        outputs = outputs if isinstance(outputs, list) else [outputs]
        return compute_loss(outputs, class_indices[labels.int()], voxel_weights, is_paired=is_paired)

    return torch.compile(compute_batch_loss, dynamic=False) if recipe.is_compiled else compute_batch_loss


def _get_learning_rate_factor(progress: float) -> float:
    return min(1, 0.05 + progress / _WARMUP_END, 0.005 + (1 - progress) / (1 - _DECAY_START))


def _supports_bfloat16(network: torch.nn.Module, device: torch.device) -> bool:
    """Return whether to train in bfloat16. On a CPU, it has turned Swin UNETR's weights into NaN."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported())
    is_transformer = any(isinstance(module, torch.nn.LayerNorm) for module in network.modules())
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and not is_transformer


def _create_optimisers(network: torch.nn.Module) -> list[torch.optim.Optimizer]:
    """Return Muon for the hidden layers, and AdamW for the biases, norms, and narrow first and last layers."""
    hidden = {weight for weight in network.parameters() if weight.ndim > 1 and min(weight.shape[:2]) > 5}
    remaining = [weight for weight in network.parameters() if weight not in hidden]
    return [
        Muon([weight for weight in network.parameters() if weight in hidden], weight_decay=_WEIGHT_DECAY),
        torch.optim.AdamW(remaining, betas=(0.9, 0.99), weight_decay=0.01),
    ]
