"""The networks that `fit_network` trains or refines, and their export in nnU-Net's results layout."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from pipelines.inference.manifest import Member
from pipelines.inference.networks import build_unet, load_network
from pipelines.inference.normalisation import MEDIAN_SCHEME
from pipelines.inference.pickles import read_checkpoint
from pipelines.inference.plans import read_plans
from pipelines.research.checkpoints import write_checkpoint
from pipelines.research.options import Architecture, NetworkSize
from pipelines.research.training.patches import Batch
from pipelines.research.training.sources import PatchSource

# Batch norm rather than nnU-Net's instance norm: a network trained on small patches can then see a whole brain at once.
# In-plane kernels at full resolution save two thirds of that stage's arithmetic.
_COMPACT: dict[str, Any] = {
    "network_class_name": "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet",
    "arch_kwargs": {
        "n_stages": 5,
        "features_per_stage": [16, 32, 64, 96, 128],
        "conv_op": "torch.nn.modules.conv.Conv3d",
        "kernel_sizes": [[1, 3, 3]] + [[3, 3, 3]] * 4,
        "strides": [[1, 1, 1]] + [[2, 2, 2]] * 4,
        "n_blocks_per_stage": [1, 1, 3, 3, 2],
        "n_conv_per_stage_decoder": [1, 1, 1, 1],
        "conv_bias": False,
        "norm_op": "torch.nn.modules.batchnorm.BatchNorm3d",
        "norm_op_kwargs": {"momentum": 0.02},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    },
    "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
}


@dataclass(frozen=True)
class Schedule:
    """The batches and default step count for one device type."""

    batches: tuple[Batch, ...]
    """Used in turn, one per step."""
    steps: int
    is_compiled: bool = False


@dataclass(frozen=True)
class Preset:
    """A network architecture with its training schedules and its tile shape for inference."""

    build_network: Callable[[int, int], torch.nn.Module]
    """Takes the channel count and the output count."""
    architecture: dict[str, Any]
    cpu_schedule: Schedule
    gpu_schedule: Schedule
    tile_shape: tuple[int, int, int]
    learning_rate: float


def _create_compact_preset(
    overrides: dict[str, Any], cpu_schedule: Schedule, gpu_schedule: Schedule, learning_rate: float
) -> Preset:
    """Return a compact preset, whose single tile holds nearly every adult brain."""
    architecture = _COMPACT | {"arch_kwargs": _COMPACT["arch_kwargs"] | overrides}

    def build_network(channel_count: int, output_count: int) -> torch.nn.Module:
        network: Any = build_unet(architecture, channel_count, output_count)
        network.apply(network.initialize)
        network.decoder.deep_supervision = True
        return cast(torch.nn.Module, network)

    return Preset(build_network, architecture, cpu_schedule, gpu_schedule, (160, 192, 160), learning_rate)


def _create_monai_preset(name: str, batch: Batch, steps: int, learning_rate: float, **sizes: Any) -> Preset:
    """Return a preset whose tile shape equals its patch shape, because its norms depend on the whole patch."""

    def build_network(channel_count: int, output_count: int) -> torch.nn.Module:
        from pipelines.inference import monai_networks  # MONAI takes seconds to import

        builder = monai_networks.build_mednext if name == "MedNeXt" else monai_networks.build_swin_unetr
        return builder(channel_count, output_count, **sizes)

    schedule = Schedule((batch,), steps)
    return Preset(build_network, {"network_class_name": name}, schedule, schedule, batch.shape, learning_rate)


_LARGE_BATCH, _TINY_SCHEDULE = Batch(2, (128, 128, 128)), Schedule((Batch(4, (32, 32, 32)),), 2600)
# Small patches give a CPU more lesions per second. The large ones show whole cavities, and the context of inference.
_CPU_BATCHES = (*[Batch(2, (48, 64, 48), is_paired=True)] * 5, Batch(2, (80, 96, 96)))
_GPU_SCHEDULE = Schedule((Batch(2, (128, 128, 128), is_paired=True),), 30_000, is_compiled=True)
PRESETS: dict[tuple[Architecture, NetworkSize], Preset] = {
    ("compact", "full"): _create_compact_preset({}, Schedule(_CPU_BATCHES, 2600), _GPU_SCHEDULE, 2e-3),
    ("compact", "tiny"): _create_compact_preset(
        {"features_per_stage": [8, 16, 32, 48, 64], "n_blocks_per_stage": [1] * 5, "norm_op_kwargs": {"momentum": 0.1}},
        _TINY_SCHEDULE,
        _TINY_SCHEDULE,
        1e-2,
    ),
    ("mednext", "full"): _create_monai_preset(
        "MedNeXt", _LARGE_BATCH, 250_000, 1e-3, features=32, kernel=5, blocks=(3, 4, 8, 8, 8)
    ),
    ("mednext", "tiny"): _create_monai_preset(
        "MedNeXt", Batch(2, (32, 32, 32)), 500, 1e-2, features=6, kernel=3, blocks=(1,) * 5
    ),
    ("swin-unetr", "full"): _create_monai_preset("SwinUNETR", _LARGE_BATCH, 250_000, 3e-4, features=48),
    ("swin-unetr", "tiny"): _create_monai_preset("SwinUNETR", Batch(1, (32, 32, 64)), 500, 1e-2, features=12),
}


def load_initial_network(
    directory: Path, member: Member, preset: Preset, sources: list[PatchSource]
) -> tuple[torch.nn.Module, Preset]:
    """Return the network of `member` in `directory`, and `preset` with that network's architecture.

    A network that was trained on z-scores has its first layer rescaled to the median normalisation. The factor is the
    mean over `sources`, so training still has to adapt the network to the contrast of each exam.
    """
    plans = read_plans(directory, member)
    network: Any = load_network(member, plans, read_checkpoint(directory / member.get_checkpoint_path("all")))
    first_layer = next(module for module in network.modules() if isinstance(module, torch.nn.Conv3d))
    for channel, (role, scheme) in enumerate(zip(sources[0].roles, plans.normalisations, strict=True)):
        if scheme == "z-score":
            mean_deviation = float(np.mean([source.tissues.deviation[role] for source in sources]))
            first_layer.weight.data[:, channel] /= mean_deviation
    return network, replace(preset, architecture=plans.architecture)


def _get_resampling_plan(kind: str, order: int, *, is_seg: bool = False) -> dict[str, Any]:
    return {
        f"resampling_fn_{kind}": "resample_data_or_seg_to_shape",
        f"resampling_fn_{kind}_kwargs": {"is_seg": is_seg, "order": order, "order_z": 0, "force_separate_z": None},
    }


def write_json(content: object, path: Path) -> None:
    """Write `content` to `path` as indented JSON."""
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_network(network: torch.nn.Module, preset: Preset, channel_count: int, directory: Path, fold: str) -> None:
    """Write the plans of `preset`, and the float16 weights of `network` as `fold`, to `directory`."""
    member = Member()
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": preset.tile_shape,
        "spacing": [1.0, 1.0, 1.0],
        "normalization_schemes": [MEDIAN_SCHEME] * channel_count,
        "use_mask_for_norm": [True] * channel_count,
        **_get_resampling_plan("data", 3),
        **_get_resampling_plan("seg", 1, is_seg=True),
        **_get_resampling_plan("probabilities", 1),
        "architecture": preset.architecture,
    }
    plans = {
        "dataset_name": "Dataset001_Compact",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(index): {} for index in range(channel_count)},
        "configurations": {member.configuration: configuration},
    }
    write_json(plans, directory / "plans.json")
    checkpoint = {
        "network_weights": copy.deepcopy(network).cpu().half().state_dict(),
        "trainer_name": "nnUNetTrainer",  # nnU-Net's predictor builds the network through this class
        "init_args": {"configuration": member.configuration},
        "inference_allowed_mirroring_axes": (2,),  # training mirrors left and right only
    }
    write_checkpoint(checkpoint, directory / member.get_checkpoint_path(fold))
