"""Conversion of torch networks to OpenVINO through `torch.export`, with a disk cache because it takes seconds."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch

_LIBRARIES = ("torch", "openvino", "monai", "nnunetv2", "dynamic-network-architectures")
_IR_FILES = ("network.xml", "network.bin")


@dataclass(frozen=True)
class NetworkSource:
    """A lazily built network, with what is needed to convert and cache it."""

    build_network: Callable[[], torch.nn.Module]
    """Called only on a cache miss."""
    input_shape: tuple[int, ...]
    """The shape of one input, without the batch axis."""
    content_key: str = ""
    """Identifies the weights and the architecture. Required for caching."""


def compile_network(source: NetworkSource, cache_directory: Path | None) -> Any:
    """Return `source` as an `openvino.CompiledModel` for the CPU, caching the conversion in `cache_directory`."""
    # Importing OpenVINO sends telemetry, unless its telemetry package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    contents = _convert_with_cache(source, cache_directory) if cache_directory else _convert_network(source)
    model = core.read_model(*contents)
    # The default precision is bfloat16 on some processors, which would make masks depend on the machine.
    return core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def _convert_network(source: NetworkSource) -> list[bytes]:
    """Return the contents of `_IR_FILES` for `source`."""
    import openvino

    shape = (1, *source.input_shape)
    program = torch.export.export(source.build_network(), (torch.empty(shape),))
    model = openvino.convert_model(program, input=(list(shape), openvino.Type.f32))
    with TemporaryDirectory() as directory:
        openvino.save_model(model, Path(directory, _IR_FILES[0]), compress_to_fp16=False)
        return [Path(directory, name).read_bytes() for name in _IR_FILES]


def _convert_with_cache(source: NetworkSource, cache_directory: Path) -> list[bytes]:
    key = repr((source.content_key, source.input_shape, _hash_converter()))
    path = cache_directory / f"{hashlib.sha256(key.encode()).hexdigest()}.zip"
    with suppress(OSError, BadZipFile, KeyError), ZipFile(path) as archive:  # zipfile verifies each member's CRC
        return [archive.read(name) for name in _IR_FILES]
    contents = _convert_network(source)
    with suppress(OSError):  # with a read-only `cache_directory`, every load converts
        cache_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache_directory) as directory:
            with ZipFile(temporary_path := Path(directory, path.name), "w") as archive:
                for name, content in zip(_IR_FILES, contents, strict=True):
                    archive.writestr(name, content)
            temporary_path.replace(path)
    return contents


@cache
def _hash_converter() -> str:
    """Hash the library versions and this package's modules, which build and rewrite the networks."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(repr([*map(version, _LIBRARIES), *sources]).encode()).hexdigest()
