"""Least squares by conjugate gradients."""

from collections.abc import Callable, Iterable

import torch

from cbctkit.geometry import Grid
from cbctkit.images import Scan, Volume
from cbctkit.progress import track
from cbctkit.solvers.setup import Setup


def cgls(scan: Scan, grid: Grid, *, iterations: int = 20) -> Volume:
    """Attenuation per mm. Stopping early is the only regularisation, so noisy scans want fewer iterations."""
    setup = Setup.of(scan, grid)
    problem = setup.problem
    target = sum((projector.adjoint(problem.data[views]) for views, projector in problem.pieces), problem.zeros())

    def normal(x: torch.Tensor) -> torch.Tensor:
        return sum((projector.adjoint(projector(x)) for _, projector in problem.pieces), problem.zeros())

    return setup.volume(conjugate_gradients(normal, target, track(range(iterations), "CGLS")))


def conjugate_gradients(
    operator: Callable[[torch.Tensor], torch.Tensor], target: torch.Tensor, steps: Iterable[int]
) -> torch.Tensor:
    """Solves operator(x) = target for a symmetric, positive operator, from zero. `target` is overwritten."""
    x, residual, direction = torch.zeros_like(target), target, target.clone()
    energy = residual.square().sum()
    for _ in steps:
        image = operator(direction)
        step = energy / (direction * image).sum().clamp(min=1e-30)
        x.addcmul_(direction, step)
        residual.addcmul_(image, step, value=-1)
        previous, energy = energy, residual.square().sum()
        direction.mul_(energy / previous.clamp(min=1e-30)).add_(residual)
    return x
