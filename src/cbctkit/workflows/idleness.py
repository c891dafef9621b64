"""A loss that keeps ReLUs alive. Without normalisation, noisy steps silence them one by one, and then whole blocks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

_LOWEST_MEAN = -1.25  # standard deviations; such a channel is positive about a tenth of the time
_WEIGHT = 0.02


@contextmanager
def idleness(network: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Collects a term for each 3×3 convolution that runs: how far its channels' means lie below `_LOWEST_MEAN`."""
    terms: list[torch.Tensor] = []

    def collect(layer: nn.Module, inputs: object, output: torch.Tensor) -> None:
        sample = output[..., ::3, ::3].float()
        spread = sample.detach().std(dim=(0, 2, 3, 4), correction=0) + 0.1
        terms.append(_WEIGHT * (_LOWEST_MEAN - sample.mean(dim=(0, 2, 3, 4)) / spread).relu().mean())

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv3d) and layer.kernel_size[-1] == 3:
                hooks.enter_context(layer.register_forward_hook(collect))
        yield terms
