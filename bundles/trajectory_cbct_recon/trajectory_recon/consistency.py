"""The step that makes an estimate agree with the measurements, most where the estimate is least certain."""

import numpy as np
import torch

from cbctkit.solvers.problem import Problem

_NOISE_SHARE = 0.5  # the measured variance includes fine detail of the object
_MOST_SURPRISE = 3.0  # standard deviations; a ray that no volume can explain must not pull harder
_TRUST = 0.7  # the exponent on the uncertainty; below 1 it hedges against an overconfident network


class Wiener:
    """Finds the likeliest error of an estimate, given the data, if its voxels err independently.

    With prior variances P and noise variances N that is P Aᵀ p, where (A P Aᵀ + N) p = y - A·estimate. It is
    approached a few views at a time, each with an exact line search, so that no step size needs tuning and no orbit
    can make it diverge.
    """

    def __init__(self, problem: Problem) -> None:
        views = len(problem.data)
        self.data = problem.data
        self.sweeps = (3 if views <= 40 else 2 if views <= 128 else 1) * (2 if problem.arc_rad < np.pi else 1)
        self.subsets = problem.small_subsets
        self.overlap = views / len(self.subsets) / float(np.prod(problem.gantry.pixel_mm))

    def __call__(self, estimate: torch.Tensor, uncertainty: torch.Tensor, variance: torch.Tensor) -> torch.Tensor:
        """`estimate`, corrected in place. Its voxels err by `uncertainty`, and the rays' noise has `variance`."""
        prior = uncertainty.log().mul_(2 * _TRUST).exp_().mul_(uncertainty.square().mean() ** (1 - _TRUST))
        random = np.random.default_rng(0)
        visited: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for sweep in range(self.sweeps):
            for index in random.permutation(len(self.subsets)):
                views, projector = self.subsets[index]
                noise = _NOISE_SHARE * variance[views].float()
                scale, denoised = visited.pop(index, None) or (
                    projector(prior).clamp_(min=0).mul_(self.overlap).add_(noise).rsqrt_(),
                    self.data[views].clone(),
                )
                surprise = projector(estimate).sub_(denoised).mul_(scale).clamp_(-_MOST_SURPRISE, _MOST_SURPRISE)
                direction = surprise * scale
                pull = projector.adjoint(direction)
                change, noise_change = pull * prior, noise.mul_(direction)
                curvature = _dot(pull, change) + _dot(direction, noise_change)
                step = _dot(surprise, surprise) / curvature.clamp(min=1e-30)
                estimate.addcmul_(change, -step)
                del pull, change  # at 512³, each holds half a gigabyte
                if sweep + 1 < self.sweeps:
                    visited[index] = scale, denoised.addcmul_(noise_change, step)
        return estimate


def _dot(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.dot(first.flatten(), second.flatten())
