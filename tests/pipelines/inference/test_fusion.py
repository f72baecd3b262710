import pytest
import torch

from pipelines.inference.fusion import FusedUNet
from pipelines.inference.networks import build_unet
from tests.support.networks import create_v2_plans, randomise_weights


@pytest.mark.parametrize(("residual", "bias"), [(False, True), (True, True), (False, False)])
def test_fused_unet_matches_original_including_borders(residual, bias):
    plans = create_v2_plans(2, (4, 6, 8), (8, 8, 8), (1, 1, 1), residual)
    architecture = plans["configurations"]["3d_fullres"]["architecture"]
    architecture["arch_kwargs"] |= {
        "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 1]],
        "kernel_sizes": [[1, 3, 3], [3, 3, 5], [3, 3, 3]],
        "conv_bias": bias,
    }
    network, batch = randomise_weights(build_unet(architecture, 2, 3), 0), torch.rand(2, 2, 6, 12, 10)
    torch.testing.assert_close(FusedUNet(network)(batch), network(batch), atol=1e-4, rtol=0)
