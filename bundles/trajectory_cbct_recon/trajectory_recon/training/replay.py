"""Trains all stages at once, without differentiating through the solver.

New scans are reconstructed with the current weights, and what each stage saw is remembered. Every step then fits the
network to patches from those memories: the change that leads to the truth, and the size of the error that remains.
Steps are cheap, and each mixes several scans and stages.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from cbctkit.images import Scan, Volume, enlarged, resample
from cbctkit.solvers import coverage
from cbctkit.solvers.setup import Setup, typical_attenuation
from cbctkit.solvers.survey import binned_to
from cbctkit.workflows.idleness import idleness
from cbctkit.workflows.pool import Draw, Example, Pool
from trajectory_recon.network import UnrolledNetwork
from trajectory_recon.stages import FEATURES, LEAST_UNCERTAINTY, Examiner, State
from trajectory_recon.training.scenes import simulate_scene

_UNCERTAINTY_WEIGHT = 0.3
_OUTLIER_LOSS = 3.0  # a usual patch has 1; one with dense metal must not outweigh its batch
_DENSE = 12.0  # times the typical attenuation; few photons cross such metal
_PATCH_SHAPES = ((48, 48, 24), (80, 80, 12))


class Replay:
    """The objective, on scenes of about `scene_voxels`. A step sees about `batch_voxels`, in one of `patch_shapes`.

    In validation it reconstructs each scene, and the loss is the log of the mean squared error.
    """

    def __init__(
        self,
        scene_voxels: int,
        batch_voxels: int,
        workers: int = 0,
        steps_per_scan: int = 32,
        patch_shapes: Sequence[tuple[int, ...]] = _PATCH_SHAPES,
    ) -> None:
        self.scene_voxels, self.batch_voxels, self.patch_shapes = scene_voxels, batch_voxels, patch_shapes
        self.pool = Pool(steps_per_scan, workers)

    def __call__(self, network: UnrolledNetwork, draw: Draw) -> dict[str, torch.Tensor]:
        rollout = partial(_rollout, network, self.scene_voxels)
        if not network.training:
            errors = torch.tensor([memory.notes for memory in rollout(draw)] or [math.nan])
            return {"loss": 2 * errors[-1].log(), "first_stage": 2 * errors[0].log()}
        self.pool.refresh(rollout, draw, next(network.parameters()).device)
        batch, remaining_errors = self._batch()
        wanted, weight = batch[:, -2], batch[:, -1]
        with idleness(network) as idle_losses:
            change, log_uncertainty = network(batch[:, :-2]).unbind(1)
        error = change - wanted
        # Relative to each scan's own error, as the log of the MSE would be; the linear term minds soft tissue.
        relative = error / remaining_errors.view(-1, 1, 1, 1)
        patch_losses = (weight * (0.6 * relative.square() + 0.4 * relative.abs())).mean(dim=(1, 2, 3))
        image_loss = _OUTLIER_LOSS * (patch_losses / _OUTLIER_LOSS).log1p().mean()
        spread = 1.25 * error.detach().abs() + LEAST_UNCERTAINTY
        uncertainty_loss = ((weight > 0) * (spread / log_uncertainty.clamp(min=-9).exp() + log_uncertainty)).mean()
        return {
            "loss": image_loss + _UNCERTAINTY_WEIGHT * uncertainty_loss + sum(idle_losses),
            "image": image_loss.detach(),
            "scans": torch.tensor(self.pool.draws),
        }

    def _batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Patches of memories that fill most of their width, and those memories' remaining errors."""
        shape, memories = self.patch_shapes[np.random.randint(len(self.patch_shapes))], self.pool.examples
        fitting = [memory for memory in memories if math.prod(memory.layers.shape[1:3]) > 0.6 * shape[0] * shape[1]]
        if not fitting or shape == min(self.patch_shapes):
            shape, fitting = min(self.patch_shapes), list(memories)
        chosen = np.random.randint(len(fitting), size=max(round(self.batch_voxels / math.prod(shape)), 1))
        batch = torch.zeros(len(chosen), FEATURES + 2, *shape, device=memories[0].layers.device)
        for slot, index in zip(batch, chosen, strict=True):
            spare = np.maximum(np.subtract(fitting[index].layers.shape[1:], shape), 0)
            patch = fitting[index].patch(np.random.randint(-4, spare + 5), shape)  # favours the faces
            slot[tuple(map(slice, patch.shape))] = patch
        return batch, torch.tensor([fitting[index].notes for index in chosen]).to(batch.device, non_blocking=True)


@torch.no_grad()
def _rollout(network: UnrolledNetwork, voxels: int, draw: Draw) -> list[Example]:
    """A memory of each stage: the features, the wanted change and a weight. Its note is the error left (RMS)."""
    scan, truth = simulate_scene(draw, voxels, next(network.parameters()).device)
    random = np.random.default_rng(draw.seed)
    setup = _setup(scan, truth, random)
    target = resample(truth, setup.working_grid).data / setup.typical_per_mm
    seen = coverage(scan.trajectory, setup.working_grid, most_voxels=24).data.to(target.device)
    seen = enlarged(seen / seen.max(), target.shape)
    weight = ((seen - 0.3) / 0.2).clamp(0.02, 1)  # what few views see counts little
    weight /= (target / _DENSE).clamp(min=1).square()  # beyond that, the relative error counts
    problem = setup.problem()
    state, examine, memories = State.first(problem), Examiner(problem), []
    for _ in range(network.stages):
        evidence = examine(state)
        layers = torch.cat([evidence.features(), torch.stack([target - state.estimate, weight])]).half()
        state = network.advance(evidence)
        error = float((weight * (state.estimate - target).square()).mean().sqrt())
        if not math.isfinite(error):
            break
        memories.append(Example(layers, max(error, 0.006)))
        if state.is_settled and random.random() < 0.5:  # some go on, so that further stages do no harm
            break
    return memories


def _setup(scan: Scan, truth: Volume, random: np.random.Generator) -> Setup:
    """About what `Setup.of` would find, read from the truth in a fraction of the time."""
    grid = truth.grid.padded(*random.integers(0, 5, (2, 3)))
    coarse = resample(truth, truth.grid.resized(np.ceil(np.divide(truth.grid.shape, 3))))
    typical = typical_attenuation(coarse) * random.uniform(0.94, 1.04)
    return Setup(binned_to(scan, grid), truth.grid, grid, typical)
