"""The default method: a short TV start, then stages of data consistency and refinement."""

import math
from dataclasses import replace

import torch
from torch import nn

from cbctkit.geometry import Grid
from cbctkit.images import Scan, Volume
from cbctkit.progress import track
from cbctkit.solvers.problem import Problem
from cbctkit.solvers.setup import Setup
from cbctkit.workflows.devices import has_bfloat16
from trajectory_recon.consistency import correction, is_contradictory, with_misfit_as_noise
from trajectory_recon.refiner import Refiner
from trajectory_recon.stages import FEATURES, GAIN, LEAST_UNCERTAINTY, MOST_UNCERTAINTY, State, useful_stages
from trajectory_recon.tiling import tiles

_BYTES_PER_VOXEL = 400  # of one pass through the refiner, in float32


class UnrolledNetwork(nn.Module):
    """Each stage corrects the estimate from the data, then one shared U-Net refines it and says how sure it is.

    The next correction goes where the network was unsure. `memory_gb` bounds the U-Net's memory, by tiling.
    """

    def __init__(self, stages: int = 5, memory_gb: float = 4.0) -> None:
        super().__init__()
        self.stages, self.memory_gb = stages, memory_gb
        self.refiner = Refiner(FEATURES, 3)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """From `State.features` (batch, 8, i, j, k) to the estimate's change and the log of its new uncertainty."""
        device = features.device.type
        fast = has_bfloat16(features.device)
        with torch.autocast(device, torch.bfloat16, enabled=fast):
            residual, gate, growth = self.refiner(features if fast else features.float()).float().unbind(1)
        change = (residual + (1 + gate) * features[:, 0].float()) / GAIN
        log_uncertainty = (features[:, 1].float() - 1.7) / 0.5 + growth
        return torch.stack([change, log_uncertainty], dim=1)

    @torch.no_grad()
    def reconstruct(self, scan: Scan, grid: Grid) -> Volume:
        """Attenuation per mm on `grid`."""
        setup = Setup.of(scan, grid)
        state, problem = State.first(setup.problem), setup.problem
        for _ in track(range(useful_stages(problem, self.stages)), "Refining"):
            problem, update = self.correct(problem, state)
            state = self.advance(state, update)
            if state.stage == 2 and is_contradictory(setup.problem, problem):
                break  # further stages would fit the contradiction
        return setup.volume(state.estimate)

    @staticmethod
    def correct(problem: Problem, state: State) -> tuple[Problem, torch.Tensor]:
        """The problem for the next stage, and this stage's correction from the data."""
        update = correction(problem, state.estimate, state.uncertainty)
        return (problem if state.stage else with_misfit_as_noise(problem, state.estimate + update)), update

    @torch.no_grad()
    def advance(self, state: State, correction: torch.Tensor) -> State:
        """The next stage's state."""
        estimate, uncertainty = state.estimate.clone(), torch.empty_like(state.uncertainty)
        for read, kept, place in tiles(estimate.shape, int(self.memory_gb * 1e9 / _BYTES_PER_VOXEL)):
            change, log_uncertainty = self(state.features(correction, read)[None])[0]
            estimate[place] += change[kept]
            uncertainty[place] = log_uncertainty[kept]
        uncertainty.clamp_(math.log(LEAST_UNCERTAINTY), math.log(MOST_UNCERTAINTY)).exp_()
        return replace(state, estimate=estimate.clamp_(min=0), uncertainty=uncertainty, stage=state.stage + 1)
