"""Construction of networks from plans and checkpoints. A plans file can name only the classes in `_CLASS_PATHS`."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from pipelines.errors import SetupError
from pipelines.inference.manifest import Member
from pipelines.inference.plans import Plans
from pipelines.inference.weights import Weights, rename_weights

_UNET_CLASSES = ("PlainConvUNet", "ResidualEncoderUNet")
_LAYER_CLASSES = ("Conv3d", "Dropout3d", "BatchNorm3d", "InstanceNorm3d", "LeakyReLU", "ReLU", "GELU")
_CLASS_PATHS = {name: f"dynamic_network_architectures.architectures.unet.{name}" for name in _UNET_CLASSES}
_CLASS_PATHS |= {name: f"torch.nn.{name}" for name in _LAYER_CLASSES}


def _get_trusted_path(path: str | None) -> str | None:
    """Return the allowlisted path for the class name in `path`. nnU-Net would import any module that `path` names."""
    if path is None:
        return None
    if (name := path.rpartition(".")[2]) not in _CLASS_PATHS:
        raise SetupError(f"The plans name {path}, but only these are supported: {', '.join(_CLASS_PATHS)}.")
    return _CLASS_PATHS[name]


def build_unet(architecture: Mapping[str, Any], in_channels: int, out_channels: int) -> torch.nn.Module:
    """Return the U-Net of the plans' `architecture`, with `in_channels` and `out_channels`."""
    arguments, class_keys = architecture["arch_kwargs"], architecture["_kw_requires_import"]
    class_path = _get_trusted_path(architecture["network_class_name"])
    arguments = arguments | {key: _get_trusted_path(arguments[key]) for key in class_keys}
    network: torch.nn.Module = get_network_from_plans(
        class_path, arguments, class_keys, in_channels, out_channels, allow_init=False, deep_supervision=False
    )
    return network


def load_network(member: Member, plans: Plans, checkpoint: Mapping[str, Any]) -> torch.nn.Module:
    """Return the network of `member` with the weights of `checkpoint`. Raise SetupError unless they fit `plans`."""
    channel_counts = len(plans.channel_names), len(plans.outputs)
    try:
        stored = checkpoint["state_dict" if member.version == 1 else "network_weights"]
        weights = {name.removeprefix("module."): tensor for name, tensor in stored.items()}
        if member.network == "unet":
            with torch.device("meta"):  # random initialisation takes longer than reading the weights
                network = build_unet(plans.architecture, *channel_counts)
            weights = _convert_v1_weights(weights, network, plans) if member.version == 1 else weights
        else:
            from pipelines.inference import monai_networks  # MONAI takes seconds to import

            adapt = monai_networks.adapt_mednext if member.network == "mednext" else monai_networks.adapt_swin_unetr
            network, weights = adapt(weights, *channel_counts)
        network.load_state_dict(weights, assign=True)
    except (KeyError, RuntimeError, TypeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise SetupError(f"The weights do not fit the network that their plans describe: {cause}") from error
    return network.float().eval()


def _convert_v1_weights(weights: Weights, network: torch.nn.Module, plans: Plans) -> dict[str, torch.Tensor]:
    """Map Generic_UNet's `weights` to PlainConvUNet, which differs only in its keys and two decoder biases."""
    arguments = plans.architecture["arch_kwargs"]
    bottleneck, last = arguments["n_stages"] - 1, arguments["n_conv_per_stage"] - 1
    renames = {
        r"^conv_blocks_context\.(\d+)\.blocks": r"encoder.stages.\1.0.convs",
        rf"^conv_blocks_context\.{bottleneck}\.0\.blocks": f"encoder.stages.{bottleneck}.0.convs",
        rf"^conv_blocks_context\.{bottleneck}\.1\.blocks\.0": f"encoder.stages.{bottleneck}.0.convs.{last}",
        r"^conv_blocks_localization\.(\d+)\.0\.blocks": r"decoder.stages.\1.convs",
        r"^conv_blocks_localization\.(\d+)\.1\.blocks\.0": rf"decoder.stages.\1.convs.{last}",
        r"^tu\.": "decoder.transpconvs.",
        r"^seg_outputs\.": "decoder.seg_layers.",
        r"\.instnorm\.": ".norm.",
    }
    parameters = dict(network.named_parameters())
    bias_names = [name for name in parameters if re.match(r"decoder\.(transpconvs|seg_layers).*bias", name)]
    zeros = {name: torch.zeros(parameters[name].shape) for name in bias_names}
    converted = zeros | rename_weights(weights, renames)
    # PlainConvUNet lists most parameters under several names.
    canonical_names = {id(parameter): name for name, parameter in parameters.items()}
    aliases = network.named_parameters(remove_duplicate=False)
    return converted | {name: converted[canonical_names[id(parameter)]] for name, parameter in aliases}
