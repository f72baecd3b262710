"""State dictionaries of checkpoints."""

import re
from collections.abc import Mapping

import torch

type Weights = Mapping[str, torch.Tensor]


def rename_weights(weights: Weights, renames: Mapping[str, str]) -> dict[str, torch.Tensor]:
    """Return `weights` with each pattern in `renames` replaced in its keys."""
    result = dict(weights)
    for pattern, replacement in renames.items():
        result = {re.sub(pattern, replacement, name): tensor for name, tensor in result.items()}
    return result
