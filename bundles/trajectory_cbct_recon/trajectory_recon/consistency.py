"""The step that makes an estimate agree with the measurements, most where the estimate is least certain."""

import math
from dataclasses import replace

import numpy as np
import torch

from cbctkit.images import smooth
from cbctkit.solvers.problem import Problem

_VIEWS_PER_SUBSET = 4
_MOST_SUBSETS = 64
_NOISE_SHARE = 0.5  # the measured variance includes fine detail of the object
_MOST_SURPRISE = 3.0  # standard deviations; a ray that no volume can explain must not pull harder
_MISFIT_SHARE = 0.4
_TRUST = 0.7  # the exponent on the uncertainty; below 1 it hedges against an overconfident network


def correction(problem: Problem, estimate: torch.Tensor, uncertainty: torch.Tensor) -> torch.Tensor:
    """The likeliest error of `estimate`, given the data, if its voxels err independently by `uncertainty`.

    With prior variances P and noise variances N this is the Wiener solution P Aᵀ p of (A P Aᵀ + N) p = y - A·estimate.
    It is approached a few views at a time, each with an exact line search, so that no step size needs tuning and
    no orbit can make it diverge.
    """
    prior = uncertainty.pow(2 * _TRUST).mul_(uncertainty.square().mean() ** (1 - _TRUST))
    subsets = problem.subsets(min(math.ceil(len(problem.data) / _VIEWS_PER_SUBSET), _MOST_SUBSETS))
    overlap = len(problem.data) / len(subsets) / float(np.prod(problem.gantry.pixel_mm))
    scales = [
        (projector(prior).clamp_(min=0) * overlap + _NOISE_SHARE * problem.variance[views]).rsqrt_().bfloat16()
        for views, projector in subsets
    ]
    x, explained_by_noise = estimate.clone(), torch.zeros_like(problem.data)
    random = np.random.default_rng(0)
    for _ in range(3 if len(problem.data) <= 64 else 2):
        for index in random.permutation(len(subsets)):
            views, projector = subsets[index]
            residual = problem.data[views] - projector(x) - explained_by_noise[views]
            surprise = (residual * scales[index]).clamp_(-_MOST_SURPRISE, _MOST_SURPRISE)
            direction = surprise * scales[index]
            pull = projector.adjoint(direction)
            change, noise_change = pull * prior, direction * problem.variance[views] * _NOISE_SHARE
            curvature = _dot(pull, change) + _dot(direction, noise_change)
            step = _dot(surprise, surprise) / curvature.clamp(min=1e-30)
            x.addcmul_(change, step)
            explained_by_noise[views] += step * noise_change
    return x.sub_(estimate)


def with_misfit_as_noise(problem: Problem, fitted: torch.Tensor) -> Problem:
    """Trusts rays less where even a fitted volume misses them, as with motion or a wrong geometry.

    Otherwise the stages would invent ever stronger structures to explain those rays.
    """
    variance = problem.variance.clone()
    for views, projector in problem.pieces:
        misfit = smooth(projector(fitted).sub_(problem.data[views]).square_(), (0, 1.5, 1.5))
        variance[views] = torch.maximum(variance[views], _MISFIT_SHARE * misfit)
    return replace(problem, variance=variance)


def is_contradictory(problem: Problem, with_misfit: Problem) -> bool:
    """Whether the misfit is several times the noise for most rays through the object."""
    views = slice(None, None, max(len(problem.data) // 8, 1))
    through_object = problem.data[views] >= 0.2 * problem.data[views].max()
    return bool((with_misfit.variance[views] / problem.variance[views])[through_object].float().median() > 4)


def _dot(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.dot(first.flatten(), second.flatten())
