"""Training of the image and label GANs, and their evaluation on held-out tumours."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, l1_loss, mse_loss
from torch.optim import AdamW, Optimizer

from pipelines.errors import UnusableInputError
from pipelines.research.cases import Dataset
from pipelines.research.checkpoints import write_checkpoint
from pipelines.research.synthesis.gligan.crops import TumourCrop
from pipelines.research.synthesis.gligan.model import GliGan
from pipelines.research.synthesis.gligan.networks import LATENT_SIZE, PRESETS
from pipelines.vocabulary import Label

_CHECKPOINT_INTERVAL_STEPS, _BATCH_SIZE, _LABEL_BATCH_SIZE = 100, 2, 4
_STAGE_2_START = 0.45


def load_or_train_gan(
    dataset: Dataset,
    directory: Path,
    size: str,
    steps: int | None,
    device: torch.device,
    on_progress: Callable[[str], None],
) -> tuple[GliGan, dict[str, Any]]:
    """Return the GAN in `directory` and its report. Training on `dataset` is started or resumed if unfinished.

    `size` names the preset, and `steps` overrides its step count. A checkpoint with other options raises
    UnusableInputError.
    """
    path, preset = directory / "gligan.pth", PRESETS[size]
    preset = replace(preset, steps=steps, label_steps=min(steps, preset.label_steps)) if steps else preset
    torch.manual_seed(0)
    gan = GliGan(preset, len(dataset.roles)).to(device)
    options = {"size": size, "steps": preset.steps, "roles": len(dataset.roles)}
    optimisers = [
        _create_optimiser(preset.learning_rate, gan.generators),
        _create_optimiser(preset.learning_rate, gan.discriminators),
        _create_optimiser(preset.label_learning_rate, gan.label_generator, gan.label_encoder),
        _create_optimiser(preset.label_learning_rate, gan.label_critic, gan.code_critic),
    ]
    checkpoint: dict[str, Any] = {"run": options, "step": 0}
    if path.exists():
        checkpoint = torch.load(path, device, weights_only=True)
    if checkpoint["run"] != options:
        raise UnusableInputError(
            f"{directory} holds a generator with {checkpoint['run']}. Repeat those options, or use another directory."
        )
    if checkpoint["step"]:
        gan.load_state_dict(checkpoint["networks"])
        for optimiser, state in zip(optimisers, checkpoint["optimisers"], strict=True):
            optimiser.load_state_dict(state)
    if "report" in checkpoint:
        return gan.eval(), checkpoint["report"]

    def save_checkpoint(step: int, **extra: object) -> None:
        state = {"networks": gan.state_dict(), "optimisers": [optimiser.state_dict() for optimiser in optimisers]}
        write_checkpoint({"run": options, "step": step} | state | extra, path)

    on_progress("Reading the tumours")
    crops, held_out = (
        [crop for case in cases if (crop := TumourCrop.from_case(dataset.read_case(case)))]
        for cases in (dataset.training_cases, dataset.validation_cases)
    )
    if not crops:
        raise UnusableInputError("No training case has a tumour of 96 mm or less to learn from.")
    directory.mkdir(parents=True, exist_ok=True)
    region_masks = torch.stack([crop.downsample_regions(preset.label_size, gan.region_count) for crop in crops])
    for step in range(checkpoint["step"], preset.steps):
        rng = np.random.default_rng(step)
        l1_error = _train_image_step(gan, crops, optimisers[:2], step / preset.steps, rng)
        if step < preset.label_steps:
            indices = rng.integers(len(region_masks), size=_LABEL_BATCH_SIZE)
            _train_label_step(gan, region_masks[indices], optimisers[2:], rng)
        if (step + 1) % 10 == 0:
            on_progress(f"GliGAN: step {step + 1} of {preset.steps}, L1 {l1_error:.3f}")
        if (step + 1) % _CHECKPOINT_INTERVAL_STEPS == 0:
            save_checkpoint(step + 1)
    report = _evaluate_gan(gan.eval(), crops, held_out, directory)
    save_checkpoint(preset.steps, report=report)
    return gan, report


def get_reconstruction_weight(progress: float) -> float:
    """Return the weight of the L1 loss at `progress`: 5 in the first stage, then rising from 1 to 100.

    The adversarial loss is weighted by the reciprocal.
    """
    return 5 if progress < _STAGE_2_START else 1 + 99 * (progress - _STAGE_2_START) / (1 - _STAGE_2_START)


def _create_optimiser(learning_rate: float, *modules: nn.Module) -> Optimizer:
    return AdamW(nn.ModuleList(modules).parameters(), learning_rate, (0.5, 0.999), weight_decay=0)


def _step_optimiser(optimiser: Optimizer, loss: torch.Tensor) -> None:
    optimiser.zero_grad()
    loss.backward(inputs=optimiser.param_groups[0]["params"])  # type: ignore[no-untyped-call]
    optimiser.step()


def _train_image_step(
    gan: GliGan, crops: Sequence[TumourCrop], optimisers: Sequence[Optimizer], progress: float, rng: np.random.Generator
) -> float:
    """Update the generators twice and the discriminators once, and return the last L1 error."""

    def compute_adversarial_loss(images: torch.Tensor, regions: torch.Tensor, is_real: bool) -> torch.Tensor:
        pairs = zip(gan.discriminators, torch.split(images, 1, 1), strict=True)
        logits = torch.cat([discriminator(torch.cat([image, regions], 1)) for discriminator, image in pairs])
        return binary_cross_entropy_with_logits(logits, torch.full_like(logits, is_real))

    weight = get_reconstruction_weight(progress)
    for _ in range(2):
        samples = (
            crops[index].sample_patch(gan.preset.patch_size_mm, gan.region_count, rng)
            for index in rng.integers(len(crops), size=_BATCH_SIZE)
        )
        noised, regions, real = (torch.stack(tensors).to(gan.device) for tensors in zip(*samples, strict=True))
        l1_error = l1_loss(generated := gan.generate_images(noised, regions), real)
        adversarial_loss = compute_adversarial_loss(generated, regions, True)
        _step_optimiser(optimisers[0], (weight * l1_error + adversarial_loss / weight) / (weight + 1))
    real_loss = compute_adversarial_loss(real, regions, True)
    _step_optimiser(optimisers[1], real_loss + compute_adversarial_loss(generated.detach(), regions, False))
    return l1_error.item()


def _train_label_step(
    gan: GliGan, real: torch.Tensor, optimisers: Sequence[Optimizer], rng: np.random.Generator
) -> None:
    """Update the auto-encoding Wasserstein GAN. One critic scores labels; the other makes latent vectors Gaussian."""
    real = real.flip((np.flatnonzero(rng.random(3) < 0.5) + 2).tolist()).to(gan.device)
    noise = torch.from_numpy(rng.standard_normal((len(real), LATENT_SIZE), np.float32)).to(gan.device)
    reconstructed, sampled = gan.label_generator(code := gan.label_encoder(real)), gan.label_generator(noise)
    label_score = gan.label_critic(reconstructed).mean() + gan.label_critic(sampled).mean()
    critic_score = label_score + gan.code_critic(code).mean()
    _step_optimiser(optimisers[0], 100 * mse_loss(reconstructed, real) - critic_score)
    pairs = (gan.label_critic, real, reconstructed), (gan.label_critic, real, sampled), (gan.code_critic, noise, code)
    losses = [_compute_critic_loss(critic, target, fake.detach()) for critic, target, fake in pairs]
    _step_optimiser(optimisers[1], torch.stack(losses).sum())


def _compute_critic_loss(critic: nn.Module, real: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    weights = torch.rand([len(real)] + [1] * (real.ndim - 1), device=real.device)
    interpolated = torch.lerp(real, fake, weights).requires_grad_()
    (gradient,) = torch.autograd.grad(critic(interpolated).sum(), interpolated, create_graph=True)
    penalty = ((gradient.flatten(1).norm(dim=1) - 1) ** 2).mean()
    loss: torch.Tensor = critic(fake).mean() - critic(real).mean() + 100 * penalty
    return loss


def _evaluate_gan(
    gan: GliGan, crops: Sequence[TumourCrop], held_out: Sequence[TumourCrop], directory: Path
) -> dict[str, Any]:
    """Write redrawn.png, and return the mean absolute errors in `held_out`, in standard deviations of the brain."""
    rng, errors, rows = np.random.default_rng(0), dict[str, list[float]](), []
    untrained = GliGan(gan.preset, len(gan.generators)).to(gan.device).eval()
    means = np.zeros((len(gan.generators), max(Label) + 1), np.float32)
    for label in Label:
        samples = (crop.z_score_images[:, crop.labels == label] for crop in crops if label in crop.labels)
        if label_means := [sample.mean(axis=1, dtype=np.float32) for sample in samples]:
            means[:, label] = np.mean(label_means, axis=0)
    for crop in held_out or crops[:3]:
        real, tumour_mask = crop.z_score_images.astype(np.float32), crop.labels > 0
        generated = {
            name: model.inpaint_lesion(real, crop.labels, crop.brain_mask, rng)
            for name, model in (("untrained", untrained), ("trained", gan))
        }
        for name, images in (generated | {"mean_of_each_label": means[:, crop.labels]}).items():
            errors.setdefault(name, []).append(float(np.abs(images - real)[:, tumour_mask].mean()))
        index, sampled = int(tumour_mask.sum(axis=(1, 2)).argmax()), gan.generate_labels(rng)
        pairs = zip(real, generated["trained"], strict=True)
        slices = [(image[index] + 3) / 8 * crop.brain_mask[index] for pair in pairs for image in pair]
        rows.append(np.hstack([*slices, crop.labels[index] / 4, sampled[len(sampled) // 2] / 4]))
    Image.fromarray((255 * np.vstack(rows[:8]).clip(0, 1)).astype(np.uint8)).save(directory / "redrawn.png")
    mean_errors = {f"error_{name}": round(float(np.mean(values)), 3) for name, values in errors.items() if held_out}
    return {"held_out_tumours": len(held_out)} | mean_errors
