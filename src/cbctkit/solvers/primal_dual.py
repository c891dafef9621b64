"""Total-variation minimisation by the stochastic primal-dual hybrid gradient method (Chambolle et al.)."""

import math

import numpy as np
import torch

from cbctkit.images import enlarged
from cbctkit.progress import track
from cbctkit.solvers.problem import Problem

_GRADIENT_SHARE = 0.15  # the dual step of the gradient, relative to that of the rays
_WEIGHT = 0.3


def minimize_tv(
    problem: Problem,
    epochs: int,
    *,
    strength: float = 1.0,
    coarse_epochs: int = 0,
    start: torch.Tensor | None = None,
    support: torch.Tensor | None = None,
    description: str = "TV",
) -> torch.Tensor:
    """The non-negative x that minimises ½ Σ residual² / variance + weight · Σ |∇x|.

    The weight is `strength` times a default that follows the noise in the image. With `coarse_epochs`, the start
    is the solution at half the resolution. A `start` that is given is overwritten. Where the mask `support` is
    false, x keeps its start.
    """
    x = problem.zeros() if start is None else start
    if coarse_epochs and min(problem.grid.shape) >= 8:
        x = minimize_tv(problem.coarser(), coarse_epochs, strength=strength, description=description)
        x = enlarged(x, problem.grid.shape)
    subsets = problem.small_subsets
    load = problem.zeros()
    for views, projector in subsets:
        torch.maximum(load, projector.adjoint(torch.ones_like(problem.data[views])), out=load)
    load *= len(subsets)
    full_load = max(float(load.max()), 1e-6)
    weight = strength * _WEIGHT * math.sqrt(full_load / problem.typical_variance)
    ray_load = 150 * (40 / epochs) ** 0.8  # short runs do best with large dual steps, and so small primal ones
    ray_step = ray_load / full_load / float(problem.grid.size_mm.max())
    gradient = _GradientDual(x, problem.grid.spacing_mm, _GRADIENT_SHARE * ray_load)
    steps = load.mul_(ray_load / full_load).add_(_GRADIENT_SHARE * ray_load).reciprocal_()
    if support is not None:
        steps *= support

    ray_duals, pull = torch.zeros_like(problem.data), problem.zeros()
    random = np.random.default_rng(0)
    for _ in track(range(epochs), description):
        for index in random.permutation(len(subsets)):
            views, projector = subsets[index]
            slack = problem.variance[views].float() * weight
            change = projector(x).sub_(problem.data[views]).addcmul_(slack, ray_duals[views], value=-1)
            change /= slack.add_(1 / ray_step)
            ray_duals[views] += change
            from_gradient = gradient.advance(x)
            from_rays = projector.adjoint(change)
            pull.add_(from_rays).add_(from_gradient)
            x.addcmul_(steps, from_gradient.add_(from_rays, alpha=len(subsets)).add_(pull), value=-1).clamp_(min=0)
            del from_rays, from_gradient  # at 512³, each holds half a gigabyte
    return x


class _GradientDual:
    """The dual variable of Σ |∇x|: a field of vectors no longer than 1."""

    def __init__(self, like: torch.Tensor, spacing: np.ndarray, load: float) -> None:
        self.field = like.new_zeros((3, *like.shape))
        self.pull = torch.zeros_like(like)
        self.scales = (1 / spacing).tolist()
        self.step = load / (4 * sum(scale**2 for scale in self.scales))

    def advance(self, x: torch.Tensor) -> torch.Tensor:
        """Takes one ascent step, and returns the change in the field's pull on x."""
        parts = [part.narrow(axis, 0, x.shape[axis] - 1) for axis, part in enumerate(self.field)]
        for axis, (part, scale) in enumerate(zip(parts, self.scales, strict=True)):
            part.add_(x.diff(dim=axis), alpha=self.step * scale)
        first, second, third = self.field
        pull = (first * first).addcmul_(second, second).addcmul_(third, third)
        self.field *= pull.clamp_(min=1).rsqrt_()
        pull.zero_()
        for axis, (part, scale) in enumerate(zip(parts, self.scales, strict=True)):
            pull.narrow(axis, 0, part.shape[axis]).sub_(part, alpha=scale)
            pull.narrow(axis, 1, part.shape[axis]).add_(part, alpha=scale)
        change, self.pull = torch.sub(pull, self.pull, out=self.pull), pull
        return change
