"""The methods under comparison."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from cbctkit import solvers
from cbctkit.geometry import Grid
from cbctkit.images import Scan, Volume
from trajectory_recon.methods import Reconstructor


@dataclass(frozen=True)
class Rivals:
    """FDK, CGLS, TV at each of `tv_strengths` times its default weight, and the network."""

    network: Reconstructor
    device: torch.device
    tv_strengths: Sequence[float]

    def __call__(self, scan: Scan, grid: Grid) -> Iterator[tuple[str, Volume]]:
        """Each method's name and volume."""
        methods: dict[str, Callable[[Scan, Grid], Volume]] = {"fdk": solvers.fdk, "cgls": solvers.cgls}
        methods |= {f"tv {strength:g}": partial(solvers.tv, strength=strength) for strength in self.tv_strengths}
        for name, method in (methods | {"learned": self.network.reconstruct}).items():
            yield name, method(scan, grid)
