"""Patches that libraries need in order to be imported with torch 2.16."""

import torch


def restore_jit_interface() -> None:
    """Define the removed decorator `torch.jit.interface` as a no-op.

    MONAI 1.6.2 and timm 1.0.22 apply it at import, to networks that are not used here. nnU-Net imports timm when it
    looks up any trainer but its default.
    """
    torch.jit.interface = lambda cls: cls  # type: ignore[attr-defined]
