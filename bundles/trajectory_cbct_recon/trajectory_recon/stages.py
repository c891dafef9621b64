"""What one stage of the learned method knows, and how the network sees it."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike

from cbctkit.images import second_difference
from cbctkit.solvers.primal_dual import minimize_tv
from cbctkit.solvers.problem import Problem
from trajectory_recon.consistency import Wiener
from trajectory_recon.feedback import Feedback

FEATURES = 16
STEPS = 6  # the first features are possible changes, times `GAIN`; the next is the uncertainty
GAIN = 8.0  # brings differences between estimates to about 1
LEAST_UNCERTAINTY = 0.002
MOST_UNCERTAINTY = 0.25  # any more, and the edges of metal would soak up every ray's misfit
_VOXEL_BLUR = 0.2  # variance, in voxels², of a voxel's mean as the projector interpolates it
Region = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class State:
    """Volumes (i, j, k) in the units of a `Problem`. Those that only inform the network are in half precision."""

    estimate: torch.Tensor
    uncertainty: torch.Tensor  # the expected size of each voxel's error
    start: torch.Tensor  # the TV estimate that the stages began with
    last_change: torch.Tensor
    stage: int = 0
    movement: float = np.inf  # the size of the last change, over that of the uncertainty
    is_settled: bool = False

    @classmethod
    def first(cls, problem: Problem) -> "State":
        views = len(problem.data)
        epochs = (6 if views <= 40 else 3 if views <= 256 else 1) * (3 if problem.arc_rad < np.pi else 1)
        start = minimize_tv(problem, epochs, strength=0.7, coarse_epochs=4 * epochs, description="Starting")
        uncertainty = (0.01 + 0.04 * start.clamp(max=1) + 0.2 * _local_range(start)).clamp_(max=MOST_UNCERTAINTY)
        return cls(start, uncertainty, start.half(), torch.zeros_like(start, dtype=torch.half))


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the data say about `state`: a `correction`, and the `feedback` from what that leaves unexplained."""

    state: State
    correction: torch.Tensor
    feedback: torch.Tensor
    maps: torch.Tensor

    def features(self, region: Region = (slice(None),) * 3) -> torch.Tensor:
        """The network's input (FEATURES, i, j, k) within `region`. Mirroring the volume only mirrors it."""
        state, correction = self.state, self.correction[region]
        estimate, uncertainty = state.estimate[region], state.uncertainty[region]
        corrected = estimate + correction
        in_plane, axial = second_difference(corrected, (1, 1, 0)), second_difference(corrected, (0, 0, 1))
        coarser = second_difference(corrected + (in_plane + axial) / 8, (1, 1, 1))
        noise, density, lopsidedness = self.maps[:, *region].float()
        steps = [
            correction,
            2 * self.feedback[region].float(),
            in_plane / 4,
            axial / 2,
            coarser / 4,
            state.last_change[region],
        ]
        channels = [
            *(GAIN * step.float() for step in steps),
            0.5 * uncertainty.log() + 1.7,
            2 * (corrected.clamp(min=-0.3) + 0.6).log(),
            torch.tanh(6 * (corrected - 1)),  # the main material, soft tissue in patients, at high contrast
            torch.tanh(12 * corrected) - 0.5,  # the same for air
            2 * torch.tanh(GAIN / 3 * (state.start[region] - estimate)),
            (correction / uncertainty).clamp_(-6, 6),
            0.7 * noise + 2,
            density + 0.8,
            3 * lopsidedness - 0.5,
            torch.full_like(correction, 1 / (1 + state.stage)),
        ]
        return torch.stack(channels)


class Examiner:
    """Holds estimates against the data of `problem`."""

    def __init__(self, problem: Problem) -> None:
        self.wiener, self.feedback, views = Wiener(problem), Feedback(problem), len(problem.data)
        self.most_sweeps = 3 if views <= 40 else 2 if views <= 128 else 1
        self.effort = 2 if problem.arc_rad < np.pi else 1
        self.sharpening = projector_blur(problem.gantry.pixel_mm[[1, 1, 0]] / problem.grid.spacing_mm)  # or edges ring

    def __call__(self, state: State) -> Evidence:
        sharpened = state.estimate - second_difference(state.estimate, self.sharpening)
        sweeps = self.effort * min(state.stage + 1, self.most_sweeps)  # a rough uncertainty does not repay many
        corrected = self.wiener(sharpened.clone(), state.uncertainty, self.feedback.variance, sweeps)
        correction = torch.sub(corrected, sharpened, out=sharpened)
        return Evidence(state, correction, self.feedback(corrected), self.feedback.maps)


def projector_blur(pixel_voxels: ArrayLike) -> np.ndarray:
    """Weights for `second_difference`: how much more the projector blurs voxel means than a pixel blurs the object."""
    return np.maximum(_VOXEL_BLUR - np.square(pixel_voxels) / 12, 0) / 2


def _local_range(volume: torch.Tensor) -> torch.Tensor:
    """The largest difference of each voxel from a face neighbour."""
    largest = torch.zeros_like(volume)
    for axis in range(3):
        steps = F.pad(volume.diff(dim=axis).abs_(), (0, 0) * (2 - axis) + (1, 1))
        for side in 0, 1:
            torch.maximum(largest, steps.narrow(axis, side, volume.shape[axis]), out=largest)
    return largest
