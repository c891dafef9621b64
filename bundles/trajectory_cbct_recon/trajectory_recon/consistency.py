"""The step that makes an estimate agree with the measurements, most where the estimate is least certain."""

from dataclasses import dataclass

import numpy as np
import torch

from cbctkit.images import enlarged, reduced
from cbctkit.projection import Projector
from cbctkit.solvers.problem import Problem

_NOISE_SHARE = 0.5  # the measured variance includes fine detail of the object
_MOST_SURPRISE = 3.0  # standard deviations; a ray that no volume can explain must not pull harder
_TRUST = 0.85  # the exponent on the uncertainty; below 1 it hedges against an overconfident network


@dataclass(frozen=True, eq=False)
class _Direction:
    """What a unit step in one subset's part of p takes from the estimate, and adds to that subset's `denoised` data."""

    change: torch.Tensor
    noise_change: torch.Tensor
    denoised: torch.Tensor
    curvature: torch.Tensor

    def follow(self, estimate: torch.Tensor, step: torch.Tensor) -> None:
        estimate.addcmul_(self.change, -step)
        self.denoised.addcmul_(self.noise_change, step)


class Wiener:
    """Finds the likeliest error of an estimate, given the data, if its voxels err independently.

    With prior variances P and noise variances N that is P Aᵀ p, where (A P Aᵀ + N) p = y - A·estimate. It is
    approached a few views at a time, by an exact search in the plane of their direction and the one before. So no step
    size needs tuning, and no orbit can make it diverge.
    """

    def __init__(self, problem: Problem) -> None:
        self.data, self.subsets = problem.data, problem.small_subsets
        self.coarse_grid = problem.coarse_grid
        coarse_detector = problem.trajectory.resized(tuple((count + 1) // 2 for count in self.data.shape[1:]))
        self.coarse_projectors = [Projector(self.coarse_grid, coarse_detector[views]) for views, _ in self.subsets]
        self.overlap = len(self.data) / len(self.subsets) / float(np.prod(problem.gantry.pixel_mm))

    def __call__(
        self, estimate: torch.Tensor, uncertainty: torch.Tensor, variance: torch.Tensor, sweeps: int
    ) -> torch.Tensor:
        """`estimate`, corrected in place. Its voxels err by `uncertainty`, and the rays' noise has `variance`."""
        prior = uncertainty.log().mul_(2 * _TRUST).exp_().mul_(uncertainty.square().mean() ** (1 - _TRUST))
        coarse_prior = reduced(prior, self.coarse_grid.shape).mul_(self.overlap)  # it only scales the rays
        order = np.random.default_rng(0).permutation(len(self.subsets))
        visited: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        last = None
        for sweep in range(sweeps):
            for index in order:
                views, projector = self.subsets[index]
                noise = _NOISE_SHARE * variance[views].float()
                if index in visited:
                    scale, denoised = visited.pop(index)
                else:
                    spread = enlarged(self.coarse_projectors[index](coarse_prior), noise.shape).clamp_(min=0)
                    scale, denoised = spread.add_(noise).rsqrt_(), self.data[views].clone()
                surprise = projector(estimate).sub_(denoised).mul_(scale).clamp_(-_MOST_SURPRISE, _MOST_SURPRISE)
                direction = surprise * scale
                pull, noise_change = projector.adjoint(direction), noise.mul_(direction)
                coupling = _dot(pull, last.change) if last else pull.new_zeros(())
                change = pull * prior
                curvature = (_dot(pull, change) + _dot(direction, noise_change)).clamp(min=1e-30)
                repeated = coupling / last.curvature if last else coupling
                step = _dot(surprise, surprise) / (curvature - repeated * coupling).clamp(min=0.1 * curvature)
                if last:
                    last.follow(estimate, -repeated * step)
                last = _Direction(change, noise_change, denoised, curvature)
                last.follow(estimate, step)
                del pull  # at 512³, it holds half a gigabyte
                if sweep + 1 < sweeps:
                    visited[index] = scale, denoised
        return estimate


def _dot(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.dot(first.flatten(), second.flatten())
