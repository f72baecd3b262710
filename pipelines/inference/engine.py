"""The in-process inference engine for every model except deepbet."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import cc3d
import numpy as np
import torch

from pipelines.errors import SetupError
from pipelines.imaging.volume import Array, Volume, parse_orientation
from pipelines.inference.fusion import FusedUNet
from pipelines.inference.manifest import Manifest, Member, Region, read_manifest
from pipelines.inference.networks import load_network
from pipelines.inference.openvino_conversion import NetworkSource
from pipelines.inference.pickles import read_checkpoint
from pipelines.inference.plans import OutputChannel, Plans, get_configuration_name, read_plans
from pipelines.inference.preprocessing import NetworkInput, crop_to_nonzero
from pipelines.inference.runners import OpenVinoRunner, Runner, TorchRunner
from pipelines.inference.settings_hash import hash_settings
from pipelines.inference.tiling import predict_tiled
from pipelines.provenance import ModelIdentity
from pipelines.vocabulary import Label


@dataclass(frozen=True)
class Checkpoint:
    """One fold of one ensemble member, loaded into a runner."""

    name: str
    member: Member
    """Its `configuration` is the one that the checkpoint names."""
    plans: Plans
    runner: Runner
    mirror_axes: tuple[int, ...]

    def predict(self, channels: torch.Tensor, *, mirroring: bool) -> torch.Tensor:
        """Return the logits (v2) or probabilities (v1) for `channels`, as each version of nnU-Net averages them.

        `mirroring` enables test-time augmentation. Raises SetupError if the output is malformed.
        """
        axes = self.mirror_axes if mirroring else ()
        output = predict_tiled(channels, self.runner, self.plans.patch_size, axes, softmax=self.plans.version == 1)
        if output.shape != (len(self.plans.outputs), *channels.shape[1:]):
            raise SetupError(f"{self.name} gave an output of the wrong shape. Install the model again.")
        if not bool(output.sum().isfinite()):
            raise SetupError(f"{self.name} gave NaN or infinite values. Install the model again.")
        return output.cpu()

    def to_probabilities(self, output: torch.Tensor) -> torch.Tensor:
        """Convert the `output` of `predict` to probabilities."""
        if self.plans.version == 1:
            return output
        return output.sigmoid() if self.plans.has_regions else output.softmax(0)


@dataclass(frozen=True, eq=False)
class Prediction:
    """A label map, and the probabilities behind it."""

    labels: Volume
    confidence: Mapping[Label, Array]
    """For each reported label, its probability in per cent on the grid of `labels`."""

    def restrict_to(self, mask: Array | np.bool_) -> Prediction:
        """Return a copy that is background outside `mask`."""
        confidence = {label: percent * mask for label, percent in self.confidence.items()}
        return Prediction(self.labels.with_array(self.labels.array * mask), confidence)


class Model:
    """A verified and loaded model. Loading is slow, so reuse an instance for every exam."""

    def __init__(
        self,
        directory: Path,
        device: torch.device,
        *,
        mirroring: bool = False,
        folds: Sequence[str] = (),
        members: Sequence[str] = (),
        cache_directory: Path | None = None,
    ) -> None:
        """Load the model in `directory` for `device`.

        Empty `folds` or `members` select all that are installed. `cache_directory` stores converted networks.
        """
        self.manifest = manifest = read_manifest(directory)
        manifest.verify_files(directory)
        selected = _select_folds(manifest, folds, members)
        self.checkpoints = [_load_checkpoint(directory, manifest, *pair, device, cache_directory) for pair in selected]
        _check_folds_share_configuration(self.checkpoints)
        self._plans = self.checkpoints[0].plans
        if manifest.regions:  # members output classes or regions, and class probabilities sum to regions
            outputs = tuple(OutputChannel(region.name, region.values, region.paints) for region in manifest.regions)
            self._plans = replace(self._plans, outputs=outputs, has_regions=True)
        _check_manifest_mapping(manifest, self._plans)
        hashes = [manifest.sha256[str(member.get_checkpoint_path(fold))] for member, fold in selected]
        networks = [(checkpoint.member.network, checkpoint.plans) for checkpoint in self.checkpoints]
        self.identity = ModelIdentity(
            name=manifest.name,
            weights_sha256=hashes[0] if len(hashes) == 1 else hashlib.sha256(" ".join(hashes).encode()).hexdigest(),
            caveat=manifest.caveat,
            mirroring=mirroring,
            folds=tuple(checkpoint.name for checkpoint in self.checkpoints),
            device="; ".join(dict.fromkeys(checkpoint.runner.description for checkpoint in self.checkpoints)),
            settings_sha256=hash_settings(manifest, networks),
        )

    @property
    def finest_spacing_mm(self) -> float:
        return min(self._plans.spacing_mm)

    def predict(self, images: Sequence[Volume], *, mirroring: bool | None = None) -> Volume:
        """Return the label map on the grid that `images` share, in any axis order. A brain extractor's label is 1.

        `mirroring` overrides the constructor's value.
        """
        return self.predict_with_confidence(images, mirroring=mirroring).labels

    def predict_with_confidence(self, images: Sequence[Volume], *, mirroring: bool | None = None) -> Prediction:
        """Return the label map of `images` as `predict` does, with the probability of each reported label."""
        mirroring = self.identity.mirroring if mirroring is None else mirroring
        directions = parse_orientation(self._plans.orientation or self.manifest.orientation)
        reoriented = [image.reorient(directions) for image in images]
        cropped, spacing_mm = crop_to_nonzero([image.array for image in reoriented]), reoriented[0].grid.spacing_mm
        groups = [[checkpoint] for checkpoint in self.checkpoints] if self.manifest.regions else [self.checkpoints]
        total, network_input = torch.zeros(()), NetworkInput(cropped, spacing_mm, groups[0][0].plans)
        for group in groups:
            if not network_input.is_compatible(group[0].plans):
                network_input = NetworkInput(cropped, spacing_mm, group[0].plans)
            outputs = (checkpoint.predict(network_input.channels, mirroring=mirroring) for checkpoint in group)
            mean = network_input.restore_geometry(sum(outputs, torch.zeros(())) / len(group))
            total = total + self._to_common_outputs(group[0].to_probabilities(mean), group[0].plans)
        probabilities = total / len(groups)

        def restore_grid(array: Array) -> Volume:
            uncropped = np.zeros(reoriented[0].grid.shape, np.uint8)
            uncropped[cropped.box] = array
            return reoriented[0].with_array(uncropped).reorient_like(images[0])

        confidence = {
            label: restore_grid((100 * self._get_label_probability(probabilities, label)).round_().numpy()).array
            for label in self.manifest.reported_labels
        }
        return Prediction(restore_grid(self._to_label_map(probabilities)), confidence)

    def _get_label_probability(self, probabilities: torch.Tensor, label: Label) -> torch.Tensor:
        """Return the probability of `label`. A region overwrites earlier ones. Classes are exclusive, so they add."""
        total = torch.zeros_like(probabilities[0])
        for probability, output in zip(probabilities, self._plans.outputs, strict=True):
            if self._plans.has_regions:
                total *= 1 - probability
            if self.manifest.labels.get(output.paints) == label:
                total += probability
        return total

    def _to_common_outputs(self, probabilities: torch.Tensor, plans: Plans) -> torch.Tensor:
        if plans.has_regions == self._plans.has_regions:
            return probabilities
        return torch.stack([probabilities[sorted(region.values)].sum(0) for region in self._plans.outputs])

    def _to_label_map(self, probabilities: torch.Tensor) -> Array:
        if self._plans.has_regions:
            values = _compose_label_map(list((probabilities > 0.5).numpy()), self._plans)
        else:
            values = probabilities.max(0).indices.numpy()
        if regions := self.manifest.regions:
            values = _compose_label_map([_remove_small_components(values, region) for region in regions], self._plans)
        lookup_table = np.zeros(256, np.uint8)
        for output in self._plans.outputs:
            lookup_table[output.paints] = self.manifest.labels.get(output.paints, output.paints)
        return np.asarray(lookup_table[values])


def _remove_small_components(values: Array, region: Region) -> Array:
    return np.asarray(cc3d.dust(np.isin(values, list(region.values)), region.min_voxels, connectivity=26) > 0)


def _compose_label_map(masks: list[Array], plans: Plans) -> Array:
    values = np.zeros(masks[0].shape, np.uint8)
    for mask, output in zip(masks, plans.outputs, strict=True):
        values[mask] = output.paints
    return values


def _select_folds(manifest: Manifest, folds: Sequence[str], members: Sequence[str]) -> list[tuple[Member, str]]:
    names = [member.name for member in manifest.members]
    if unknown := set(members) - set(names):
        raise SetupError(f'{manifest.name} has no member "{min(unknown)}". Choose from {", ".join(names)}.')
    selected = [member for member in manifest.members if member.name in (members or names)]
    for member in selected:
        if unknown := set(folds) - set(member.folds):
            raise SetupError(f'{manifest.name} has no fold "{min(unknown)}". Choose from {", ".join(member.folds)}.')
    return [(member, fold) for member in selected for fold in member.folds if fold in (folds or member.folds)]


def _check_folds_share_configuration(checkpoints: list[Checkpoint]) -> None:
    for first, second in pairwise(checkpoints):
        if first.member.name == second.member.name and first.member.configuration != second.member.configuration:
            raise SetupError(
                f"{first.name} was trained with the configuration {first.member.configuration} and {second.name} with "
                f"{second.member.configuration}. Give folds of one configuration."
            )


def _check_manifest_mapping(manifest: Manifest, plans: Plans) -> None:
    if len(plans.channel_names) != (len(manifest.channels) or 1):
        raise SetupError(f"{manifest.name} takes {len(plans.channel_names)} channels, which its manifest does not map.")
    values = {output.paints for output in plans.outputs} - {0}
    if values != (set(manifest.labels) if manifest.kind == "tumour" else {1}):
        raise SetupError(f"{manifest.name} gives the labels {sorted(values)}, which its manifest does not map.")


def _load_checkpoint(
    directory: Path, manifest: Manifest, member: Member, fold: str, device: torch.device, cache_directory: Path | None
) -> Checkpoint:
    checkpoint = read_checkpoint(directory / member.get_checkpoint_path(fold))
    member = member.model_copy(update={"configuration": get_configuration_name(checkpoint, member.configuration)})
    plans = read_plans(directory, member)

    def build_cpu_network() -> torch.nn.Module:
        network = load_network(member, plans, checkpoint)
        return FusedUNet(network) if member.network == "unet" else network

    runner: Runner
    if device.type == "cpu" and member.network != "swin-unetr":
        content_key = repr((manifest.sha256[str(member.get_checkpoint_path(fold))], member.network, plans))
        source = NetworkSource(build_cpu_network, (len(plans.channel_names), *plans.patch_size), content_key)
        runner = OpenVinoRunner(source, cache_directory)
    else:
        runner = TorchRunner(load_network(member, plans, checkpoint), device)
    axes = checkpoint.get("inference_allowed_mirroring_axes") if member.version == 2 else (0, 1, 2)
    return Checkpoint(f"{member.name}/{fold}", member, plans, runner, tuple(axes or ()))
