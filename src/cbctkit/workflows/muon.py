"""The Muon optimiser (Jordan et al.) for convolutions; PyTorch's own takes only matrices."""

from collections.abc import Iterable

import torch
from torch import nn

_KERNEL_RATE = 10.0  # over AdamW's


class Muon(torch.optim.AdamW):
    """Steps each wide convolution along its orthogonalised momentum, and the other parameters as AdamW does.

    A step changes a layer's outputs by about as much however many inputs it has. A fixed size per weight would throw
    the widest layers so far that their ReLUs never fire again.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float = 0.02) -> None:
        super().__init__(list(parameters), lr=lr, betas=(0.9, 0.98), weight_decay=0.0)
        self.kernel_decay = weight_decay

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.ndim > 1 and len(weight) >= 8:
                    momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                    self.state[weight].setdefault("step", torch.zeros(()))  # AdamW expects it when loading
                    direction = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95).flatten(1)
                    update = _orthogonalized(direction).view(weight.shape)
                    weight.mul_(1 - group["lr"] * self.kernel_decay)
                    outputs, inputs = direction.shape
                    weight.add_(update, alpha=-_KERNEL_RATE * group["lr"] * (outputs / inputs) ** 0.5)
                    weight.grad = None
        super().step()


def _orthogonalized(matrix: torch.Tensor) -> torch.Tensor:
    """A matrix with the same singular vectors and singular values near 1, by Newton–Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalized(matrix.T).T.contiguous()
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
