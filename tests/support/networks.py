"""Random-weight models in the exact layouts of nnU-Net v1 and v2, built with nnU-Net's own classes."""

import json
import pickle
import shutil
from collections import OrderedDict

import numpy as np
import torch
from nnunet.network_architecture.generic_UNet import Generic_UNet
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from node.models.catalogue import CATALOGUE
from pipelines.inference.monai_networks import adapt_swin_unetr, build_mednext
from pipelines.inference.weights import rename_weights

HD_BET_CONFIGURATION = "3d_fullres_1x1x1_ps96x192x192_bs8"
TWO_LABELS = {"background": 0, "edema": 1, "enhancing tumor": 2}
REGIONS = {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": 3, "resection cavity": 4}


def randomise_weights(network, seed):
    """Randomise all parameters of `network` from `seed`, and return it in evaluation mode.

    The initial values of norm layers would hide swapped keys. Filters sum to 0, so no label dominates everywhere.
    """
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter.copy_(0.2 * noise + name.endswith("weight"))
            else:
                parameter.copy_((noise - noise.mean((1, 2, 3, 4), keepdim=True)) * (2 / parameter[0].numel()) ** 0.5)
    return network.eval()


def create_v2_plans(
    channels, features, patch_size, spacing, residual=False, masked=True, old_format=False, transpose=(0, 1, 2)
):
    """Return the contents of a plans.json for `channels` inputs. `old_format` selects that before nnU-Net 2.2."""
    stage_count = len(features)
    kernels, strides = [[3, 3, 3]] * stage_count, [[1, 1, 1]] + [[2, 2, 2]] * (stage_count - 1)
    if patch_size[0] % 2 ** (stage_count - 1) or list(patch_size) == [96, 192, 192]:
        strides[-1] = [1, 2, 2]
    settings = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": list(patch_size),
        "spacing": list(spacing),
        "normalization_schemes": ["ZScoreNormalization"] * channels,
        "use_mask_for_norm": [masked] * channels,
    }
    for kind, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        settings[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        settings[f"resampling_fn_{kind}_kwargs"] = {
            "is_seg": kind == "seg",
            "order": order,
            "order_z": 0,
            "force_separate_z": None,
        }
    if old_format:
        settings |= {
            "UNet_class_name": "PlainConvUNet",
            "UNet_base_num_features": features[0],
            "unet_max_num_features": features[-1],
            "n_conv_per_stage_encoder": [2] * stage_count,
            "n_conv_per_stage_decoder": [2] * (stage_count - 1),
            "num_pool_per_axis": [stage_count - 1] * 3,
            "pool_op_kernel_sizes": strides,
            "conv_kernel_sizes": kernels,
        }
    else:
        settings["architecture"] = {
            "network_class_name": "dynamic_network_architectures.architectures.unet."
            + ("ResidualEncoderUNet" if residual else "PlainConvUNet"),
            "arch_kwargs": {
                "n_stages": stage_count,
                "features_per_stage": list(features),
                "conv_op": "torch.nn.modules.conv.Conv3d",
                "kernel_sizes": kernels,
                "strides": strides,
                "n_blocks_per_stage" if residual else "n_conv_per_stage": [2] * stage_count,
                "n_conv_per_stage_decoder": [2] * (stage_count - 1),
                "conv_bias": True,
                "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
                "norm_op_kwargs": {"eps": 1e-5, "affine": True},
                "dropout_op": None,
                "dropout_op_kwargs": None,
                "nonlin": "torch.nn.LeakyReLU",
                "nonlin_kwargs": {"inplace": True},
            },
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        }
    return {
        "dataset_name": "Dataset001_Test",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "label_manager": "LabelManager",
        "transpose_forward": list(transpose),
        "transpose_backward": np.argsort(transpose).tolist(),
        "foreground_intensity_properties_per_channel": {str(index): {} for index in range(channels)},
        "configurations": {"3d_fullres": settings},
    }


def write_v2_model(
    directory,
    channels=("T1", "T1ce", "T2", "FLAIR"),
    labels=TWO_LABELS,
    folds=("0",),
    configuration="3d_fullres",
    weights=None,
    features=(4, 8, 16),
    patch_size=(32, 32, 32),
    spacing=(1, 1, 1),
    trainer_name="nnUNetTrainer",
    **options,
):
    """Write an nnU-Net v2 results `directory` and return it. `options` are passed to `create_v2_plans`."""
    plans = create_v2_plans(len(channels), features, patch_size, spacing, **options)
    if configuration != "3d_fullres":  # the weights fit 3d_fullres too, but give other labels with it
        base = plans["configurations"]["3d_fullres"]
        overrides = {key: base[key] for key in ("spacing", "patch_size")}
        plans["configurations"][configuration] = {"inherits_from": "3d_fullres", **overrides}
        base |= {"spacing": [2 * step for step in spacing], "patch_size": [2 * size for size in patch_size]}
    dataset = {"channel_names": dict(enumerate(channels)), "labels": labels, "file_ending": ".nii.gz"}
    dataset |= {"regions_class_order": [1, 2, 3, 4]} if labels is REGIONS else {}
    directory.mkdir(parents=True)
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset))
    manager = PlansManager(plans)
    settings = manager.get_configuration(configuration)
    architecture = (
        settings.network_arch_class_name,
        settings.network_arch_init_kwargs,
        settings.network_arch_init_kwargs_req_import,
    )
    for seed, fold in enumerate(folds):
        network = get_network_from_plans(
            *architecture, len(channels), manager.get_label_manager(dataset).num_segmentation_heads
        )
        checkpoint = {
            "network_weights": weights or randomise_weights(network, seed).state_dict(),
            "logging": {"mean_fg_dice": [np.float32(0.8)], "dice_per_class_or_region": [[np.float64(0.8)]]},
            "init_args": {"plans": plans, "configuration": configuration, "device": torch.device("cuda")},
            "trainer_name": trainer_name,
            "inference_allowed_mirroring_axes": (0, 1, 2),
        }
        (directory / f"fold_{fold}").mkdir()
        torch.save(checkpoint, directory / f"fold_{fold}" / "checkpoint_final.pth")
    return directory


def build_v1_network(base_features=3, pool_count=2, class_count=3):
    """Return nnU-Net v1's Generic_UNet with random weights."""
    layers = (torch.nn.Conv3d, torch.nn.InstanceNorm3d, {"eps": 1e-5, "affine": True}, torch.nn.Dropout3d, {"p": 0})
    network = Generic_UNet(
        *(4, base_features, class_count, pool_count, 2, 2, *layers),
        deep_supervision=True,
        final_nonlin=lambda logits: logits,
        pool_op_kernel_sizes=[[2, 2, 2]] * pool_count,
        conv_kernel_sizes=[[3, 3, 3]] * (pool_count + 1),
        convolutional_pooling=True,
        convolutional_upsampling=True,
    )
    network.do_ds, network.inference_apply_nonlin = False, lambda logits: logits.softmax(1)
    return randomise_weights(network, 0)


def write_v1_model(
    directory, weights, checkpoint, folds=("0",), base_features=3, pool_count=2, class_count=3, patch=32, spacing=1.0
):
    """Write an nnU-Net v1 results `directory` with `weights` in each fold's file `checkpoint`, and return it."""
    stage = {
        "patch_size": np.array([patch] * 3),
        "current_spacing": np.array([spacing] * 3),
        "pool_op_kernel_sizes": [[2, 2, 2]] * pool_count,
        "conv_kernel_sizes": [[3, 3, 3]] * (pool_count + 1),
    }
    plans = {
        "num_modalities": 4,
        "num_classes": class_count - 1,
        "base_num_features": base_features,
        "plans_per_stage": {0: stage},
        "normalization_schemes": OrderedDict.fromkeys(range(4), "nonCT"),
        "use_mask_for_norm": OrderedDict.fromkeys(range(4), np.True_),
        "transpose_forward": [0, 1, 2],
    }
    for fold in folds:
        (directory / f"fold_{fold}").mkdir(parents=True)
        content = {"state_dict": weights, "plot_stuff": ([np.float32(0.5)], [np.float64(0.4)])}
        torch.save(content, directory / f"fold_{fold}" / checkpoint, _use_new_zipfile_serialization=False)
    (directory / "plans.pkl").write_bytes(pickle.dumps(plans, protocol=3).replace(b"numpy._core", b"numpy.core"))
    return directory


def write_hd_glio_model(directory, base_features=3, pool_count=2, **sizes):
    """Write a model in HD-GLIO's layout to `directory`, and return its nnU-Net v1 network."""
    network = build_v1_network(base_features, pool_count)
    weights = OrderedDict((f"module.{name}", tensor) for name, tensor in network.state_dict().items())
    write_v1_model(
        directory, weights, "model_final_checkpoint.model", base_features=base_features, pool_count=pool_count, **sizes
    )
    (directory / "version").write_text("2")
    return network


def write_hd_bet_model(directory, **sizes):
    """Write a model in HD-BET's layout to `directory`, and return the directory."""
    return write_v2_model(
        directory, ["MR"], {"background": 0, "brain": 1}, ["all"], HD_BET_CONFIGURATION, masked=False, **sizes
    )


def edit_plans(directory, configuration="3d_fullres", plans_changes=(), **configuration_changes):
    """Update the plans.json in `directory` and its `configuration`, and return the directory."""
    plans = json.loads((directory / "plans.json").read_text()) | dict(plans_changes)
    plans["configurations"][configuration] |= configuration_changes
    (directory / "plans.json").write_text(json.dumps(plans))
    return directory


def write_brats_model(directory, members, spacing=1.0):
    """Write `members` of the BraTS 2024 ensemble to `directory`, and return it.

    The winners' networks are not on PyPI, so the checkpoint keys follow their source code.
    """
    for member in (member for member in CATALOGUE["brats2024"].manifest.members if member.name in members):
        path = directory / "Segmentation_Tasks/nnUNet/nnUNet_results"
        if member.network == "mednext":
            network = build_mednext(4, 5, features=2, kernel=5, blocks=(3, 4, 8, 8, 8))
            renames = {r"^enc_stages\.": "enc_block_", r"^down_blocks\.": "down_"}
            for depth in range(4):
                renames |= {f"^up_blocks.{3 - depth}": f"up_{depth}", f"^dec_stages.{3 - depth}": f"dec_block_{depth}"}
            weights = rename_weights(network.state_dict(), renames) | dict.fromkeys(
                ["dummy_tensor", "out_1.conv_out.bias"], torch.ones(1)
            )
            write_v1_model(
                path / "nnUNet/3d_fullres" / member.folder,
                weights,
                member.checkpoint,
                member.folds,
                class_count=5,
                spacing=spacing,
            )
            continue
        options = {"old_format": True, "spacing": [spacing] * 3}
        if member.network == "swin-unetr":
            network, _ = adapt_swin_unetr({"swinViT.patch_embed.proj.weight": torch.zeros(12)}, 4, 4)
            options |= {
                "weights": network.state_dict() | {"out_dec0.conv.conv.bias": torch.ones(4)},
                "patch_size": [64] * 3,
            }
        write_v2_model(
            path / member.folder, ["t1c", "t1", "t2f", "t2"], REGIONS, member.folds, member.configuration, **options
        )
    return directory


def zip_directory(directory, path):
    """Archive `directory` as the zip file `path`, and return its path."""
    return path.with_name(shutil.make_archive(str(path.with_suffix("")), "zip", directory).rpartition("/")[2])
