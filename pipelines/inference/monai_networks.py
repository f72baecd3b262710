"""The BraTS 2024 winners' Swin UNETR and MedNeXt, built by adapting MONAI's implementations."""

import torch
from torch.nn.functional import pad

from pipelines.inference.monai_compat import MedNeXt, MedNeXtDownBlock, PatchMergingV2, SwinUNETR
from pipelines.inference.weights import Weights, rename_weights

type NetworkAndWeights = tuple[torch.nn.Module, dict[str, torch.Tensor]]


class _LegacyPatchMerging(PatchMergingV2):
    """MONAI's patch merging at the time of training, which takes two of the eight neighbours twice.

    The current class loads the same weights without an error, but gives other labels.
    """

    _OFFSETS = ("000", "100", "010", "001", "101", "010", "001", "111")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = pad(x, (0, 0, 0, x.shape[3] % 2, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        starts = (map(int, offset) for offset in self._OFFSETS)
        merged: torch.Tensor = self.reduction(self.norm(torch.cat([x[:, d::2, h::2, w::2] for d, h, w in starts], -1)))
        return merged


def build_swin_unetr(in_channels: int, out_channels: int, features: int) -> torch.nn.Module:
    """Return a Swin UNETR with `in_channels`, `out_channels` and an embedding of size `features`."""
    return SwinUNETR(in_channels, out_channels, feature_size=features, downsample=_LegacyPatchMerging)  # type: ignore[arg-type]


def adapt_swin_unetr(weights: Weights, in_channels: int, out_channels: int) -> NetworkAndWeights:
    """Return a Swin UNETR of the size of `weights`, and `weights` without the deep-supervision heads."""
    network = build_swin_unetr(in_channels, out_channels, len(weights["swinViT.patch_embed.proj.weight"]))
    return network, {name: tensor for name, tensor in weights.items() if not name.startswith("out_dec")}


def build_mednext(
    in_channels: int, out_channels: int, features: int, kernel: int, blocks: tuple[int, ...]
) -> torch.nn.Module:
    """Return a MedNeXt with MedNeXt-L's expansion ratios. `blocks` has a count per level, the bottleneck last."""
    network = MedNeXt(
        init_filters=features,
        in_channels=in_channels,
        out_channels=out_channels,
        encoder_expansion_ratio=(3, 4, 8, 8),
        decoder_expansion_ratio=(8, 8, 4, 3),
        bottleneck_expansion_ratio=8,
        kernel_size=kernel,
        use_residual_connection=True,
        blocks_down=blocks[:4],
        blocks_bottleneck=blocks[4],
        blocks_up=blocks[3::-1],
    )
    # The authors' down blocks use the expansion ratio of the next stage, and MONAI's use that of the previous stage.
    network.down_blocks = torch.nn.ModuleList(
        MedNeXtDownBlock(features * 2**depth, features * 2 ** (depth + 1), ratio, kernel, use_residual_connection=True)
        for depth, ratio in enumerate((4, 8, 8, 8))
    )
    return network


def adapt_mednext(weights: Weights, in_channels: int, out_channels: int) -> NetworkAndWeights:
    """Return a MedNeXt of the size of `weights`, and `weights` under MONAI's keys. The authors' keys are accepted."""
    renames = {r"^enc_block_": "enc_stages.", r"^down_(?=\d)": "down_blocks."}
    for depth in range(4):
        renames |= {f"^up_{depth}": f"up_blocks.{3 - depth}", f"^dec_block_{depth}": f"dec_stages.{3 - depth}"}
    training_only = ("dummy_tensor", "out_1", "out_2", "out_3", "out_4")
    state = rename_weights({name: weights[name] for name in weights if not name.startswith(training_only)}, renames)
    levels = (*(f"enc_stages.{depth}." for depth in range(4)), "bottleneck.")
    blocks = tuple(sum(name.startswith(level) and name.endswith("conv1.weight") for name in state) for level in levels)
    kernel = state["bottleneck.0.conv1.weight"].shape[-1]
    return build_mednext(in_channels, out_channels, len(state["stem.weight"]), kernel, blocks), state
