"""GliGAN's networks, in the paper's size and in a size that a CPU can train."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from pipelines.inference.monai_compat import SwinUNETR, UNet

LATENT_SIZE = 100


@dataclass(frozen=True)
class Preset:
    """Network sizes and training schedule. The `label_` fields apply to the label GAN."""

    patch_size_mm: int
    """The edge length of the training patches."""
    steps: int
    learning_rate: float
    critic_features: tuple[int, ...]
    label_size: int
    label_features: int
    label_steps: int
    label_learning_rate: float
    uses_swin: bool


PRESETS = {
    "full": Preset(96, 480_000, 1e-4, (48, 96, 192, 384, 768), 64, 512, 200_000, 2e-4, uses_swin=True),
    "small": Preset(32, 600, 2e-3, (8, 16, 32), 16, 64, 600, 1e-3, uses_swin=False),
}


def build_generator(preset: Preset, region_count: int) -> nn.Module:
    """Build the `preset` network that maps a noised sequence and `region_count` masks to that sequence."""
    if preset.uses_swin:
        return SwinUNETR(1 + region_count, 1, feature_size=48)
    no_norm: Any = None  # normalisation would make the generated intensities depend on the crop size
    return UNet(3, 1 + region_count, 1, channels=(16, 32, 48), strides=(2, 2), num_res_units=1, norm=no_norm)


def build_critic(
    input_count: int, features: tuple[int, ...], output_count: int = 1, *, is_spectral: bool = True
) -> nn.Sequential:
    """Build a network with one stride-2 convolution for each of `features`, and global average pooling."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise((input_count, *features)):
        convolution = nn.Conv3d(in_channels, out_channels, 4, 2, 1)
        layers += [spectral_norm(convolution) if is_spectral else convolution, nn.LeakyReLU(0.2)]
    head = [nn.Conv3d(features[-1], output_count, 3, padding=1), nn.AdaptiveAvgPool3d(1), nn.Flatten()]
    return nn.Sequential(*layers, *head)


def get_label_widths(preset: Preset) -> tuple[int, ...]:
    """Return the label generator's channel count at each resolution, from 4 voxels to `preset.label_size`."""
    return tuple(preset.label_features >> level for level in range((preset.label_size // 4).bit_length()))


def build_label_generator(preset: Preset, region_count: int) -> nn.Module:
    """Build the `preset` network that maps a latent vector to `region_count` masks from -1 to 1."""
    widths = get_label_widths(preset)
    layers = [nn.Linear(LATENT_SIZE, widths[0] * 4**3), nn.Unflatten(1, (widths[0], 4, 4, 4)), nn.ReLU()]
    for in_channels, out_channels in pairwise(widths):
        layers += [nn.Upsample(scale_factor=2), nn.Conv3d(in_channels, out_channels, 3, padding=1)]
        layers += [nn.InstanceNorm3d(out_channels, affine=True), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv3d(widths[-1], region_count, 3, padding=1), nn.Tanh())


def build_code_critic(width: int) -> nn.Module:
    """Build the critic of latent vectors, with two hidden layers of `width` units."""
    hidden_layers = [nn.Linear(LATENT_SIZE, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden_layers, nn.Linear(width, 1))
