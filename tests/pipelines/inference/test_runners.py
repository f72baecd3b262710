import sys

import pytest
import torch

from pipelines.errors import SetupError, TryAgainError
from pipelines.inference.openvino_conversion import NetworkSource
from pipelines.inference.runners import OpenVinoRunner, TorchRunner, select_device
from pipelines.inference.tiling import predict_tiled
from tests.support.networks import randomise_weights

CPU, PATCH_SIZE = torch.device("cpu"), (8, 8, 8)


class LimitedConv3d(torch.nn.Conv3d):
    def __init__(self, max_batch_size):
        super().__init__(2, 3, 3, padding=1)
        self.max_batch_size = max_batch_size

    def forward(self, batch):
        if len(batch) > self.max_batch_size:
            raise torch.OutOfMemoryError
        return super().forward(batch)


def predict_random_input(runner):
    channels = torch.rand((2, 13, 7, 11), generator=torch.Generator().manual_seed(0))
    return predict_tiled(channels, runner, PATCH_SIZE, (0, 2), softmax=True)


def test_tiling_halves_batch_on_out_of_memory_and_runners_agree():
    network = randomise_weights(LimitedConv3d(max_batch_size=3), 0)
    batched = TorchRunner(network, CPU)
    batched.batch_size = 12
    expected = predict_random_input(TorchRunner(network, CPU))
    torch.testing.assert_close(predict_random_input(batched), expected)
    assert batched.batch_size == 3
    torch.testing.assert_close(
        predict_random_input(OpenVinoRunner(NetworkSource(lambda: network, (2, *PATCH_SIZE)))), expected
    )


def test_cached_network_is_reused_until_its_key_changes_or_its_file_is_corrupt(tmp_path):
    networks, built_keys = (
        {key: randomise_weights(LimitedConv3d(max_batch_size=1), seed) for seed, key in enumerate("ab")},
        [],
    )

    def assert_cached_output_matches(key, cache_directory=tmp_path):
        source = NetworkSource(lambda: built_keys.append(key) or networks[key], (2, *PATCH_SIZE), key)
        expected = predict_random_input(TorchRunner(networks[key], CPU))
        torch.testing.assert_close(predict_random_input(OpenVinoRunner(source, cache_directory)), expected)

    assert_cached_output_matches("a")
    (path,) = tmp_path.iterdir()
    assert_cached_output_matches("b")
    assert_cached_output_matches("a")
    assert built_keys == ["a", "b"]
    weights = networks["a"].weight.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    assert_cached_output_matches("a")
    assert_cached_output_matches("a")
    assert built_keys == ["a", "b", "a"]
    assert_cached_output_matches("a", cache_directory=path / "not-writable")


def test_tiling_raises_if_one_tile_exceeds_memory():
    with pytest.raises(TryAgainError, match="does not fit"):
        predict_random_input(TorchRunner(LimitedConv3d(max_batch_size=0), CPU))


def test_openvino_telemetry_is_disabled():
    OpenVinoRunner(NetworkSource(lambda: LimitedConv3d(max_batch_size=1), (2, *PATCH_SIZE)))
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__ == "openvino.tools.ovc.telemetry_stub"


def test_select_device_does_not_fall_back_from_requested_gpu():
    with pytest.raises(SetupError, match="no GPU"):
        select_device("cuda:99")
