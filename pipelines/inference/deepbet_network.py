"""deepbet's 3D LinkNet as a torch module.

deepbet ships its weights in TorchScript archives, and TorchScript is unsupported on Python 3.14. Only the tensors are
read from those archives. Attribute names here are the ones in the archives.
"""

import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any
from zipfile import ZipFile

import torch
from torch import nn

from pipelines.errors import SetupError


def _add_norm_and_relu(convolution: nn.Conv3d | nn.ConvTranspose3d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.InstanceNorm3d(convolution.out_channels), nn.ReLU(inplace=True))


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.double_conv = _add_norm_and_relu(nn.Conv3d(in_channels, out_channels, 3, stride, 1, bias=False))
        self.double_conv.append(nn.Conv3d(out_channels, out_channels, 3, 1, 1, bias=False))
        self.double_conv.append(nn.InstanceNorm3d(out_channels))
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv3d(in_channels, out_channels, 1, stride, bias=False))
            self.downsample.append(nn.InstanceNorm3d(out_channels))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.double_conv(features) + self.downsample(features))


def _build_encoder_stage(in_channels: int, out_channels: int) -> nn.Sequential:
    block1, block2 = _ResidualBlock(in_channels, out_channels), _ResidualBlock(out_channels, out_channels)
    return nn.Sequential(OrderedDict(block1=block1, block2=block2))


def _build_decoder_stage(in_channels: int, out_channels: int) -> nn.Sequential:
    width, stride = in_channels // 4, in_channels // out_channels
    conv1 = _add_norm_and_relu(nn.Conv3d(in_channels, width, 1, bias=False))
    tp_conv = _add_norm_and_relu(nn.ConvTranspose3d(width, width, 3, stride, 1, stride - 1, bias=False))
    conv2 = _add_norm_and_relu(nn.Conv3d(width, out_channels, 1, bias=False))
    return nn.Sequential(OrderedDict(conv1=conv1, tp_conv=tp_conv, conv2=conv2))


class LinkNet(nn.Module):
    """Maps one channel to the probabilities of background and brain. Each input size must be a multiple of 32."""

    def __init__(self) -> None:
        super().__init__()
        self.init = _add_norm_and_relu(nn.Conv3d(1, 16, 7, 2, 3, bias=False)).append(nn.MaxPool3d(3, 2, 1))
        encoder_channels = ((16, 16), (16, 32), (32, 64), (64, 128))
        self.down0, self.down1, self.down2, self.down3 = (_build_encoder_stage(*pair) for pair in encoder_channels)
        decoder_channels = ((128, 64), (64, 32), (32, 16), (16, 16))
        self.up0, self.up1, self.up2, self.up3 = (_build_decoder_stage(*pair) for pair in decoder_channels)
        self.tp_conv1 = _add_norm_and_relu(nn.ConvTranspose3d(16, 8, 3, 2, 1, 1))
        self.conv = _add_norm_and_relu(nn.Conv3d(8, 8, 3, 1, 1))
        self.tp_conv2 = nn.ConvTranspose3d(8, 2, 2, 2)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        """Return the class probabilities for `batch`."""
        features, skips = self.init(batch), []
        for stage in (self.down0, self.down1, self.down2, self.down3):
            skips.append(features)
            features = stage(features)
        for stage in (self.up0, self.up1, self.up2, self.up3):
            features = stage(features) + skips.pop()
        return torch.softmax(self.tp_conv2(self.conv(self.tp_conv1(features))), 1)


class _ArchiveUnpickler(pickle.Unpickler):
    """Reads modules as plain namespaces, and float32 tensors. Any other class raises SetupError."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive, self._root = archive, PurePosixPath(archive.namelist()[0]).parts[0]
        super().__init__(archive.open(f"{self._root}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__":
            return SimpleNamespace
        match module, name:
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: storage.as_strided(size, stride, offset)
            case "torch", "FloatStorage":
                return torch.float32
            case "collections", "OrderedDict":
                return OrderedDict
        raise SetupError(f"{self._archive.filename} contains the unsupported class {module}.{name}. Reinstall deepbet.")

    def persistent_load(self, storage_id: Any) -> torch.Tensor:
        _, dtype, key, *_ = storage_id
        return torch.frombuffer(bytearray(self._archive.read(f"{self._root}/data/{key}")), dtype=dtype)


def _iterate_tensors(module: SimpleNamespace, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor):
            yield prefix + name, value
        elif isinstance(value, SimpleNamespace):
            yield from _iterate_tensors(value, f"{prefix}{name}.")


def load_linknet(archive_path: Path) -> LinkNet:
    """Return a LinkNet in evaluation mode with the weights of the TorchScript archive at `archive_path`."""
    with ZipFile(archive_path) as archive:
        weights = dict(_iterate_tensors(_ArchiveUnpickler(archive).load()))
    with torch.device("meta"):
        network = LinkNet()
    network.load_state_dict(weights, assign=True)
    return network.eval()
