"""Restricted unpickling of checkpoints and v1 plans. A pickle can run any code, so only data types are allowed."""

import codecs
import pickle
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy._core import multiarray

from pipelines.errors import SetupError

_ALLOWED_GLOBALS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": codecs.encode,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    # NumPy 2 renamed the module.
    "numpy.core.multiarray.scalar": multiarray.scalar,
    "numpy.core.multiarray._reconstruct": multiarray._reconstruct,
    "numpy._core.multiarray.scalar": multiarray.scalar,
    "numpy._core.multiarray._reconstruct": multiarray._reconstruct,
}


_ZIP_MAGIC = b"PK\x03\x04"


class _RestrictedUnpickler(pickle.Unpickler):
    allowed_globals = _ALLOWED_GLOBALS

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.allowed_globals:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
        return self.allowed_globals[f"{module}.{name}"]


class _LegacyCheckpointUnpickler(_RestrictedUnpickler):
    allowed_globals = _ALLOWED_GLOBALS | {
        "builtins.set": set,
        "__builtin__.set": set,
        "torch.device": torch.device,
        "torch.Size": torch.Size,
        "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
        "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    }


def read_plain_pickle(path: Path) -> Any:
    """Unpickle `path`. Raise SetupError if it is damaged or names a global outside the allowlist."""
    try:
        with path.open("rb") as file:
            return _RestrictedUnpickler(file).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise SetupError(
            f"{path} is damaged, or holds more than numbers and text ({error}). It is not used."
        ) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load the checkpoint at `path`. Raise SetupError if it is damaged or names a global outside the allowlist."""
    with path.open("rb") as file:
        is_zip_format = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    try:
        checkpoint: dict[str, Any] = _load_zip_checkpoint(path) if is_zip_format else _load_legacy_checkpoint(path)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as error:
        raise SetupError(f"{path} is damaged, or holds more than weights, numbers and text. It is not used.") from error
    return checkpoint


def _load_zip_checkpoint(path: Path) -> Any:
    number_types = [type(np.dtype(code)) for code in "?bhilBHILefd"]
    named_globals = [(value, name) for name, value in _ALLOWED_GLOBALS.items()]
    with torch.serialization.safe_globals([*named_globals, *number_types]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _load_legacy_checkpoint(path: Path) -> Any:
    """Load the format before torch 1.6, which nnU-Net v1 models can have and `weights_only=True` does not read.

    torch unpickles everything in the file through `pickle_module`, so the allowlist applies instead.
    """
    restricted_pickle = SimpleNamespace(
        __name__="restricted_pickle",
        Unpickler=_LegacyCheckpointUnpickler,
        load=lambda file, **options: _LegacyCheckpointUnpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", pickle_module=restricted_pickle, weights_only=False)
