"""The 3 × 3 × 3 convolution of both learned methods."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

_POINTS = (1, -1, 2, -2, 0.5, -0.5, 0)  # and infinity
_SLICES = len(_POINTS) - 1  # of the output, at a time


def _powers(count: int) -> np.ndarray:
    """Evaluates polynomials with `count` coefficients at the points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_OF_INPUT, _OF_KERNEL, _TO_OUTPUT = (
    torch.tensor(matrix, dtype=torch.float32)
    for matrix in (np.linalg.inv(_powers(_SLICES + 2)).T, _powers(3), _powers(_SLICES).T)
)


class Convolution(nn.Conv3d):
    """Keeps the size. To infer in float32 on a CPU, it uses Winograd's method (Lavin and Gray) along the first axis.

    Six slices then take 8 plane convolutions in place of 18, and differ by rounding only.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_cpu_float32 = input.device == torch.device("cpu") and input.dtype == torch.float32
        if not is_cpu_float32 or torch.is_autocast_enabled("cpu") or torch.is_grad_enabled() or len(input) > 1:
            return super().forward(input)
        length, *plane = input.shape[2:]
        slices, output = input[0].movedim(0, -1).flatten(1), input.new_empty(length, *plane, self.out_channels)
        kernels = torch.einsum("pi,ocijk->pojkc", _OF_KERNEL, self.weight).contiguous().movedim(-1, 2)
        biases = [self.bias] + [None] * len(_POINTS)  # every output slice takes the first point's plane once
        for first in range(0, length, _SLICES):
            near = slices[max(first - 1, 0) : first + _SLICES + 1]
            mixed = _OF_INPUT[:, int(first == 0) :][:, : len(near)] @ near
            planes = mixed.view(len(mixed), 1, *plane, -1).movedim(-1, 2)
            filtered = [
                F.conv2d(*terms, padding=1).movedim(1, -1) for terms in zip(planes, kernels, biases, strict=True)
            ]
            target = output[first : first + _SLICES].flatten(1)
            torch.mm(_TO_OUTPUT[: len(target)], torch.cat(filtered).flatten(1), out=target)
        return output[None].movedim(-1, 1)
