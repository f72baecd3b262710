"""An equivalent U-Net decoder with fewer multiplications, which are the bottleneck on a CPU.

Each stage upsamples, concatenates the skip connection and convolves. The upsampling and its half of that convolution
are both linear, so they fuse into one transposed convolution of the coarse map: 16 products per voxel instead of 29.
"""

from typing import Any

import torch
from torch.nn.functional import conv3d, conv_transpose3d, pad


class _FusedStage(torch.nn.Module):
    def __init__(self, up: torch.nn.ConvTranspose3d, stage: Any) -> None:
        super().__init__()
        block, channel_count = stage.convs[0], up.out_channels
        # The upsampling's bias becomes the weight of an extra channel of ones, so it is zero-padded like the others.
        bias = torch.zeros(channel_count) if up.bias is None else up.bias
        weight = torch.cat([up.weight, bias[None, :, None, None, None].expand_as(up.weight[:1])])
        padding = [size - 1 for size in block.conv.kernel_size]
        self.coarse_weight = torch.nn.Parameter(conv3d(weight, block.conv.weight[:, :channel_count], padding=padding))
        self.skip_weight = torch.nn.Parameter(block.conv.weight[:, channel_count:].contiguous())
        self.bias, self.stride, self.padding = block.conv.bias, up.stride, block.conv.padding
        self.rest = torch.nn.Sequential(*block.all_modules[1:], *stage.convs[1:])

    def forward(self, coarse: torch.Tensor, skip: torch.Tensor) -> Any:
        with_ones = pad(coarse, (0, 0, 0, 0, 0, 0, 0, 1), value=1.0)
        upsampled = conv_transpose3d(with_ones, self.coarse_weight, stride=self.stride, padding=self.padding)
        return self.rest(conv3d(skip, self.skip_weight, self.bias, padding=self.padding) + upsampled)


class FusedUNet(torch.nn.Module):
    """An inference-only equivalent of the nnU-Net `network`, with fused decoder stages."""

    @torch.no_grad()
    def __init__(self, network: Any) -> None:
        super().__init__()
        decoder = network.decoder
        self.encoder, self.head = network.encoder, decoder.seg_layers[-1]
        self.stages = torch.nn.ModuleList(map(_FusedStage, decoder.transpconvs, decoder.stages, strict=True))
        self.eval()

    def forward(self, batch: torch.Tensor) -> Any:
        """Return the logits for `batch`."""
        *skips, features = self.encoder(batch)
        for stage, skip in zip(self.stages, reversed(skips), strict=True):
            features = stage(features, skip)
        return self.head(features)
