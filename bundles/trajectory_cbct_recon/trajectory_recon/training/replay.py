"""Trains all stages at once, without differentiating through the solver.

Now and then a new scan is reconstructed with the current weights, and what each stage saw is remembered. Every
step then fits the network to patches from those memories: the change that leads to the truth, and the size of the
error that remains. Steps are cheap, and each mixes several scans and stages.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from cbctkit.images import Scan, Volume, enlarged, resample
from cbctkit.solvers import coverage
from cbctkit.solvers.problem import Problem
from cbctkit.solvers.setup import Setup, typical_attenuation
from cbctkit.solvers.survey import binned_to
from trajectory_recon.network import UnrolledNetwork
from trajectory_recon.stages import LEAST_UNCERTAINTY, Examiner, State
from trajectory_recon.training.scenes import Scene

_UNCERTAINTY_WEIGHT = 0.3
_DENSE = 12.0  # times the typical attenuation; few photons cross such metal


@dataclass(frozen=True)
class _Memory:
    """One stage of one scan. `values` (channels, i, j, k) are the features, the wanted change and a weight."""

    values: torch.Tensor
    remaining_error: torch.Tensor  # root mean square, after the stage

    def patch(self, shape: tuple[int, ...]) -> torch.Tensor:
        """A randomly mirrored patch (channels, i, j, k); of two places, the one that holds more error."""
        candidates = [self._crop(shape) for _ in range(2)]
        patch = max(candidates, key=lambda values: float(values[-2, ::4, ::4, ::4].abs().sum()))
        patch = patch.flip([axis for axis in (1, 2, 3) if np.random.rand() < 0.5])
        patch = patch.transpose(1, 2) if np.random.rand() < 0.5 else patch
        missing = np.subtract(shape, patch.shape[1:]).tolist()
        return F.pad(patch, (0, missing[2], 0, missing[1], 0, missing[0]))

    def _crop(self, shape: tuple[int, ...]) -> torch.Tensor:
        spare = np.maximum(np.subtract(self.values.shape[1:], shape), 0)
        corner = np.clip(np.random.randint(-4, spare + 5), 0, spare)  # favours the faces, which few patches hold
        return self.values[:, *map(slice, corner, corner + shape)]


class Replay:
    """The objective. A scene is simulated once in `steps_per_scan` steps; the last `memories` stages are kept.

    In validation it reconstructs each scene, and the loss is the log of the mean squared error.
    """

    def __init__(
        self,
        steps_per_scan: int = 32,
        memories: int = 300,
        patches: int = 3,
        patch_width: int = 48,
        patch_height: int = 24,
    ) -> None:
        self.steps_per_scan, self.patches = steps_per_scan, patches
        self.patch_shape = (patch_width, patch_width, patch_height)
        self.memories: deque[_Memory] = deque(maxlen=memories)
        self.steps = 0

    def __call__(self, network: UnrolledNetwork, scene: Scene) -> dict[str, torch.Tensor]:
        if not network.training:
            errors = [memory.remaining_error for memory in _rollout(network, scene)]
            return {"loss": 2 * errors[-1].log(), "first_stage": 2 * errors[0].log()}
        is_filling = 6 * len(self.memories) < (self.memories.maxlen or 0)
        if self.steps % (min(3, self.steps_per_scan) if is_filling else self.steps_per_scan) == 0:
            self.memories.extend(_rollout(network, scene))
        self.steps += 1

        chosen = [self.memories[n] for n in np.random.randint(len(self.memories), size=self.patches)]
        batch = torch.stack([memory.patch(self.patch_shape) for memory in chosen]).float()
        wanted, weight = batch[:, -2], batch[:, -1]
        change, log_uncertainty = network(batch[:, :-2]).unbind(1)
        error = change - wanted
        # Relative to each scan's own error, as the log of the MSE would be; the linear term minds soft tissue.
        relative = error / torch.stack([memory.remaining_error for memory in chosen]).view(-1, 1, 1, 1)
        image_loss = (weight * (0.6 * relative.square() + 0.4 * relative.abs())).mean()
        spread = 1.25 * error.detach().abs() + LEAST_UNCERTAINTY
        uncertainty_loss = ((weight > 0) * (spread / log_uncertainty.clamp(min=-9).exp() + log_uncertainty)).mean()
        return {"loss": image_loss + _UNCERTAINTY_WEIGHT * uncertainty_loss, "image": image_loss.detach()}


@torch.no_grad()
def _rollout(network: UnrolledNetwork, scene: Scene) -> Iterator[_Memory]:
    scan, truth = scene.simulate(next(network.parameters()).device)
    random = np.random.default_rng(scene.seed)
    setup = _setup(scan, truth, random)
    target = resample(truth, setup.working_grid).data / setup.typical_per_mm
    seen = coverage(scan.trajectory, setup.working_grid, most_voxels=24).data.to(target.device)
    seen = enlarged(seen / seen.max(), target.shape)
    weight = ((seen - 0.3) / 0.2).clamp(0.02, 1)  # what few views see counts little
    weight /= (target / _DENSE).clamp(min=1).square()  # beyond that, the relative error counts
    state, examine = State.first(setup.problem), Examiner(setup.problem)
    for _ in range(network.stages):
        evidence = examine(state)
        values = torch.cat([evidence.features(), torch.stack([target - state.estimate, weight])]).half()
        state = network.advance(evidence)
        error = (weight * (state.estimate - target).square()).mean().sqrt()
        yield _Memory(values, error.clamp(min=0.006))
        if state.is_settled and random.random() < 0.7:  # some go on, so that further stages do no harm
            return


def _setup(scan: Scan, truth: Volume, random: np.random.Generator) -> Setup:
    """About what `Setup.of` would find, read from the truth in a fraction of the time."""
    grid = truth.grid.padded(*random.integers(0, 5, (2, 3)))
    coarse = resample(truth, truth.grid.resized(np.ceil(np.divide(truth.grid.shape, 3))))
    typical = typical_attenuation(coarse) * random.uniform(0.94, 1.04)
    return Setup(Problem.of(binned_to(scan, grid), grid, typical), truth.grid, grid, typical)
