"""Atomic writing of checkpoints."""

from pathlib import Path

import torch


def write_checkpoint(content: object, path: Path) -> None:
    """Write `content` to `path` atomically, so an interruption leaves the previous checkpoint intact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, temporary_path := path.with_suffix(".part"))
    temporary_path.replace(path)
