"""A common representation of the plans of nnU-Net v1 and v2."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from pipelines.errors import SetupError
from pipelines.inference.manifest import Member
from pipelines.inference.normalisation import MEDIAN_SCHEME
from pipelines.inference.pickles import read_plain_pickle

_NORMALISATIONS = {
    "ZScoreNormalization": "z-score",
    MEDIAN_SCHEME: "median",
    "nonCT": "z-score",
    "RescaleTo01Normalization": "0 to 1",
    "NoNormalization": "none",
}
_SUPPORTED_VALUES = {"preprocessor_name": "DefaultPreprocessor", "resampling_fn_data": "resample_data_or_seg_to_shape"}


@dataclass(frozen=True)
class OutputChannel:
    """One channel of a network's output."""

    name: str
    values: frozenset[int]
    """The label values that it represents: one for a class, any number for a region."""
    paints: int
    """The value that its voxels get in the label map."""


@dataclass(frozen=True)
class Plans:
    """How to prepare a network's input and read its output. `hash_settings` hashes these field names.

    `spacing_mm` and `patch_size` are in the order of the transposed axes.
    """

    version: int
    architecture: dict[str, Any]
    channel_names: tuple[str, ...]
    outputs: tuple[OutputChannel, ...]
    has_regions: bool
    transpose: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    patch_size: tuple[int, ...]
    normalisations: tuple[str, ...]
    masked: tuple[bool, ...]
    resampling: dict[str, Any]
    """nnU-Net's `order`, `order_z` and `force_separate_z` for the images."""
    orientation: str | None = None
    """Set where nnU-Net's image reader reorients every image. It then overrides the manifest's orientation."""


def get_configuration_name(checkpoint: dict[str, Any], default: str) -> str:
    """Return the configuration that `checkpoint` names, as nnU-Net does, or else `default`.

    The plans hold several configurations, and the weights may fit any of them.
    """
    return str(checkpoint.get("init_args", {}).get("configuration", default))


def read_plans(root: Path, member: Member) -> Plans:
    """Return the plans of `member` under the model directory `root`. Raise SetupError if they are unsupported."""
    directory = root / member.folder
    try:
        plans = _read_v1_plans(directory) if member.version == 1 else _read_v2_plans(directory, member.configuration)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, AssertionError) as error:
        raise SetupError(f"The plans in {directory} are unusable: {error!r}. Give a full results directory.") from error
    if len(plans.patch_size) != 3:
        raise SetupError(f"{directory} holds a 2D model. Give a 3D one, such as 3d_fullres.")
    return plans


def _parse_normalisations(names: list[str], directory: Path) -> tuple[str, ...]:
    if unknown := set(names) - _NORMALISATIONS.keys():
        raise SetupError(f"{directory} uses the non-MRI normalisation {min(unknown)}. Give a model trained on MRI.")
    return tuple(_NORMALISATIONS[name] for name in names)


def _read_v2_plans(directory: Path, configuration: str) -> Plans:
    plans, dataset = (json.loads((directory / name).read_bytes()) for name in ("plans.json", "dataset.json"))
    manager = PlansManager(plans)
    with warnings.catch_warnings(action="ignore"):  # it warns when it converts the format before nnU-Net 2.2
        settings = manager.get_configuration(configuration)
    if settings.previous_stage_name:
        raise SetupError(f"{directory} holds the second stage of a cascade. Give a model such as 3d_fullres.")
    for key, supported in _SUPPORTED_VALUES.items():
        if (actual := settings.configuration[key]) != supported:
            raise SetupError(f"The {key} of {directory} is {actual}, and only {supported} is supported.")
    names = dataset.get("channel_names") or dataset["modality"]
    labels = LabelManager(dataset["labels"], dataset.get("regions_class_order"))
    return Plans(
        version=2,
        architecture=settings.configuration["architecture"],
        channel_names=tuple(names[key] for key in sorted(names, key=int)),
        outputs=_list_outputs(labels),
        has_regions=labels.has_regions,
        transpose=tuple(manager.transpose_forward),
        spacing_mm=tuple(map(float, settings.spacing)),
        patch_size=tuple(settings.patch_size),
        normalisations=_parse_normalisations(settings.normalization_schemes, directory),
        masked=tuple(settings.use_mask_for_norm),
        resampling=settings.configuration["resampling_fn_data_kwargs"],
        orientation="RAS" if plans.get("image_reader_writer", "").endswith("WithReorient") else None,
    )


def _list_outputs(labels: LabelManager) -> tuple[OutputChannel, ...]:
    names = {_to_value_set(values): name for name, values in labels.label_dict.items()}
    if labels.has_regions:
        regions = zip(map(_to_value_set, labels.foreground_regions), labels.regions_class_order, strict=True)
    elif labels.all_labels == list(values := range(labels.num_segmentation_heads)):
        regions = zip(map(_to_value_set, values), values, strict=True)
    else:
        raise ValueError(f"the label values {labels.all_labels} are not consecutive from 0")
    return tuple(OutputChannel(names[region], region, value) for region, value in regions)


def _to_value_set(values: Any) -> frozenset[int]:
    return frozenset(map(int, values if isinstance(values, list | tuple) else [values]))


def _read_v1_plans(directory: Path) -> Plans:
    plans = read_plain_pickle(directory / "plans.pkl")
    stage = plans["plans_per_stage"][max(plans["plans_per_stage"])]
    strides = [[1, 1, 1], *([int(step) for step in steps] for steps in stage["pool_op_kernel_sizes"])]
    kernels = [[int(size) for size in sizes] for sizes in stage["conv_kernel_sizes"]]
    if any(kernel != kernels[0] for kernel in kernels):  # v1's decoder then takes the kernel of the next deeper stage
        raise SetupError(f"The kernels in {directory} differ between stages, so the v1 network cannot be converted.")
    channels, convolutions = range(plans["num_modalities"]), int(plans.get("conv_per_stage", 2))
    base_features, label_values = int(plans["base_num_features"]), range(plans["num_classes"] + 1)
    return Plans(
        version=1,
        architecture={
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": {
                "n_stages": len(strides),
                "features_per_stage": [min(base_features * 2**depth, 320) for depth in range(len(strides))],
                "kernel_sizes": kernels,
                "strides": strides,
                "n_conv_per_stage": convolutions,
                "n_conv_per_stage_decoder": convolutions,
                # nnU-Net v1 fixes these in its trainer.
                "conv_op": "torch.nn.Conv3d",
                "conv_bias": True,
                "norm_op": "torch.nn.InstanceNorm3d",
                "norm_op_kwargs": {"eps": 1e-5, "affine": True},
                "nonlin": "torch.nn.LeakyReLU",
                "nonlin_kwargs": {"inplace": True},
            },
            "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
        },
        channel_names=tuple(map(str, channels)),
        outputs=tuple(OutputChannel(str(value), frozenset([value]), value) for value in label_values),
        has_regions=False,
        transpose=tuple(map(int, plans.get("transpose_forward") or range(3))),
        spacing_mm=tuple(map(float, stage["current_spacing"])),
        patch_size=tuple(map(int, stage["patch_size"])),
        normalisations=_parse_normalisations([plans["normalization_schemes"][index] for index in channels], directory),
        masked=tuple(bool(plans["use_mask_for_norm"][index]) for index in channels),
        resampling={"order": 3, "order_z": 0, "force_separate_z": None},
    )
