"""The default method: a short TV start, then stages of data consistency and refinement."""

import math

import torch
from torch import nn

from cbctkit.geometry import Grid
from cbctkit.images import Scan, Volume
from cbctkit.memory import budget_bytes, reusing_memory
from cbctkit.progress import track
from cbctkit.solvers.problem import Problem
from cbctkit.solvers.setup import Setup
from cbctkit.solvers.slabs import solve
from cbctkit.workflows.devices import fast_dtype, fast_precision
from trajectory_recon.refiner import Refiner
from trajectory_recon.stages import (
    FEATURES,
    GAIN,
    LEAST_UNCERTAINTY,
    MOST_UNCERTAINTY,
    STEPS,
    Evidence,
    Examiner,
    State,
)
from trajectory_recon.tiling import tiles

_LARGEST_STEP = 5.0  # that the U-Net sees; at dense metal, its gates would grow with the steps that they multiply
_MIRRORS = ((), (2, 3, 4), (2,), (3, 4))  # in turn, so that the stages average their errors
_SETTLED_MOVEMENT = 0.28
_TILE_SHARE = 0.2  # of the memory budget
_CPU_TILE_BYTES = 3e9
_BYTES_PER_VOXEL = 400  # of one pass through the refiner, in float32


class UnrolledNetwork(nn.Module):
    """Each stage corrects the estimate from the data, then one shared U-Net refines it and says how sure it is.

    The next correction goes where the network was unsure. It stops once the estimate has settled, or after `stages`.
    """

    def __init__(self, stages: int = 8) -> None:
        super().__init__()
        self.stages = stages
        self.refiner = Refiner(FEATURES, STEPS + 2)

    def forward(self, features: torch.Tensor, stage: int = 0) -> torch.Tensor:
        """From `Evidence.features` (batch, 16, i, j, k) to the estimate's change and the log of its new uncertainty."""
        excess = (1 + features[:, :STEPS].square().sum(dim=1) / _LARGEST_STEP**2).sqrt()
        inputs = features.to(fast_dtype(features.device), copy=True)
        inputs[:, :STEPS] /= excess[:, None].to(inputs.dtype)
        with fast_precision(features.device):
            outputs = self.refiner(inputs, _MIRRORS[stage % len(_MIRRORS)])
        *gates, addition, growth = outputs.to(torch.float32, memory_format=torch.contiguous_format).unbind(1)
        change = features[:, 0] + 0.5 * excess * addition
        for gate, step in zip(gates, features.unbind(1), strict=False):
            change = change.addcmul(gate, step)
        return torch.stack([change / GAIN, (features[:, STEPS] - 1.7) / 0.5 + growth], dim=1)

    @torch.no_grad()
    @reusing_memory()
    def reconstruct(self, scan: Scan, grid: Grid) -> Volume:
        """Attenuation per mm on `grid`."""
        return solve(Setup.of(scan, grid), self._refined, share=1 - _TILE_SHARE)

    def _refined(self, problem: Problem) -> torch.Tensor:
        state, examine = State.first(problem), Examiner(problem)
        is_dense = len(problem.data) >= max(*problem.grid.shape[:2], 128)  # such scans settle early
        for _ in track(range(min(self.stages, 3) if is_dense else self.stages), "Refining"):
            state = self.advance(examine(state))
            if state.is_settled:
                break
        return state.estimate

    @torch.no_grad()
    def advance(self, evidence: Evidence) -> State:
        """The next stage's state."""
        state = evidence.state
        estimate, uncertainty = state.estimate.clone(), torch.empty_like(state.uncertainty)
        for read, kept, place in tiles(estimate.shape, _tile_voxels(estimate.device)):
            change, log_uncertainty = self(evidence.features(read)[None], state.stage)[0]
            estimate[place] += change[kept]
            uncertainty[place] = log_uncertainty[kept]
        uncertainty.clamp_(math.log(LEAST_UNCERTAINTY), math.log(MOST_UNCERTAINTY)).exp_()
        change = torch.sub(estimate.clamp_(min=0), state.estimate, out=torch.empty_like(state.last_change))
        movement = float(change.float().norm() / uncertainty.norm())
        if movement >= state.movement:  # it has begun to swing, as it may at dense metal
            estimate.sub_(change, alpha=0.5).clamp_(min=0)
        is_settled = not _SETTLED_MOVEMENT < movement < state.movement
        return State(estimate, uncertainty, state.start, change, state.stage + 1, movement, is_settled)


def _tile_voxels(device: torch.device) -> int:
    most_bytes = _CPU_TILE_BYTES if device.type == "cpu" else math.inf
    return int(min(_TILE_SHARE * budget_bytes(device), most_bytes) / _BYTES_PER_VOXEL)
