"""The Muon optimiser for convolutions. torch's own takes only matrices, and needs fast bfloat16."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalised updates, scaled so that AdamW's learning rates suit it."""

    def __init__(self, parameters: Iterable[torch.Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 1e-3, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the weights. Those of equal shape are batched, which saves most kernel launches."""
        (group,), weights_by_shape = self.param_groups, defaultdict(list)
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            weights_by_shape[weight.shape].append(weight)
        for weights in weights_by_shape.values():
            gradients, state = torch.stack([weight.grad for weight in weights]), self.state[weights[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            updates = _orthogonalise_matrices(gradients.lerp(state["momentum"].lerp_(gradients, 0.05), 0.95).flatten(2))
            step_size = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5
            for weight, update in zip(weights, updates.reshape(gradients.shape), strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-step_size)


def _orthogonalise_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Run five Newton-Schulz iterations on `matrices`, which bring every singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise_matrices(matrices.mT).mT
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
