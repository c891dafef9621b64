"""Least squares by conjugate gradients."""

from functools import partial

import torch

from cbctkit.geometry import Grid
from cbctkit.images import Scan, Volume
from cbctkit.progress import track
from cbctkit.solvers.problem import Problem
from cbctkit.solvers.setup import Setup
from cbctkit.solvers.slabs import solve


def cgls(scan: Scan, grid: Grid, *, iterations: int = 20) -> Volume:
    """Attenuation per mm. Stopping early is the only regularisation, so noisy scans want fewer iterations."""
    return solve(Setup.of(scan, grid), partial(_least_squares, iterations=iterations))


def _least_squares(problem: Problem, iterations: int) -> torch.Tensor:
    x, residual = problem.zeros(), problem.zeros()
    for views, projector in problem.pieces:
        residual += projector.adjoint(problem.data[views])
    direction, energy = residual.clone(), residual.square().sum()
    for _ in track(range(iterations), "CGLS"):
        image = sum((projector.adjoint(projector(direction)) for _, projector in problem.pieces), problem.zeros())
        step = energy / (direction * image).sum().clamp(min=1e-30)
        x.addcmul_(direction, step)
        residual.addcmul_(image, step, value=-1)
        previous, energy = energy, residual.square().sum()
        direction.mul_(energy / previous.clamp(min=1e-30)).add_(residual)
    return x
