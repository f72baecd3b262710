"""Back ends that execute a network: OpenVINO on the CPU, and torch on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

import torch

from pipelines.errors import SetupError
from pipelines.inference.openvino_conversion import NetworkSource, compile_network
from pipelines.memory import return_freed_memory

type ForwardFunction = Callable[[torch.Tensor], torch.Tensor]


class Runner(Protocol):
    """Executes one network on `device`, in batches of up to `batch_size` tiles."""

    device: torch.device
    description: str
    batch_size: int

    def open_session(self) -> AbstractContextManager[ForwardFunction]:
        """Yield a function from a batch to its float32 logits, which are valid until the next call or the block's end.

        Working memory is held only inside the block.
        """


def select_device(name: str = "auto") -> torch.device:
    """Return the torch device `name`, where "auto" prefers a GPU. Raise SetupError if a requested GPU is missing."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SetupError(f'There is no GPU "{name}" that torch can use. Check the driver, or set the device to "cpu".')
    return device


def describe_device(device: torch.device) -> str:
    """Return the name of `device`, with the product name for a GPU."""
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


class TorchRunner:
    """A `Runner` that executes `network` with torch: in float16 on a GPU, and in float32 otherwise."""

    def __init__(self, network: torch.nn.Module, device: torch.device) -> None:
        self._network, self._is_gpu = network, device.type == "cuda"
        self.device = device
        self.description = f"{describe_device(device)}, torch, {'float16' if self._is_gpu else 'float32'}"
        self.batch_size = 4 if self._is_gpu else 1

    @contextmanager
    def open_session(self) -> Iterator[ForwardFunction]:
        """Move the weights to `device` for the block only, because a whole ensemble does not fit on a small GPU."""
        self._network.to(self.device)
        try:
            with torch.no_grad(), torch.autocast("cuda", torch.float16, enabled=self._is_gpu):
                yield lambda batch: self._network(batch).float()
        finally:
            self._network.cpu()


class OpenVinoRunner:
    """A `Runner` that executes `source` with OpenVINO on the CPU."""

    def __init__(self, source: NetworkSource, cache_directory: Path | None = None) -> None:
        self._compiled = compile_network(source, cache_directory)
        self.device, self.description, self.batch_size = torch.device("cpu"), "cpu, OpenVINO, float32", 1

    @contextmanager
    def open_session(self) -> Iterator[ForwardFunction]:
        """Create an inference request, and release its memory at the end of the block."""
        return_freed_memory()
        infer = partial(self._compiled.create_infer_request().infer, share_inputs=True, share_outputs=True)
        try:
            yield lambda batch: torch.from_numpy(infer(batch.contiguous().numpy())[0])
        finally:
            self._compiled.release_memory()
