"""Muon (Jordan et al. 2024) for convolutions. PyTorch's own takes only matrices."""

from collections.abc import Iterable

import torch


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for the inner convolutions' kernels, and AdamW for everything else, at one rate."""

    def __init__(self, parameters: Iterable[torch.nn.Parameter], lr: float, weight_decay: float = 0.03) -> None:
        kernels: list[torch.nn.Parameter] = []
        others: list[torch.nn.Parameter] = []
        for parameter in parameters:
            (kernels if parameter.ndim > 2 and min(parameter.shape[:2]) >= 8 else others).append(parameter)
        groups = [{"params": kernels}, {"params": others, "weight_decay": 0.0}]
        super().__init__(groups, lr=lr, betas=(0.9, 0.99), weight_decay=weight_decay)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        for kernel in group["params"]:
            momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
            self.state[kernel].setdefault("step", torch.tensor(0.0))  # AdamW expects it in a checkpoint
            matrix = kernel.grad.lerp(momentum.lerp_(kernel.grad, 0.05), 0.95).flatten(1)
            update = _orthogonalized(matrix).reshape(kernel.shape)
            kernel.mul_(1 - group["lr"] * group["weight_decay"])
            kernel.sub_(update, alpha=0.2 * group["lr"] * max(matrix.shape) ** 0.5)  # as large as AdamW's steps
            kernel.grad = None
        super().step()


def _orthogonalized(matrix: torch.Tensor) -> torch.Tensor:
    """A wide matrix with its singular values brought near 1, by Newton-Schulz iteration."""
    matrix = (matrix / (matrix.norm() + 1e-12)).bfloat16()
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix.float()
