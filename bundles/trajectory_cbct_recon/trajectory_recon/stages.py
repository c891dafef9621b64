"""What one stage of the learned method knows, and how the network sees it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from cbctkit.solvers.primal_dual import minimize_tv
from cbctkit.solvers.problem import Problem
from cbctkit.solvers.redundancy import Arc

FEATURES = 8
GAIN = 8.0  # brings differences between estimates to about 1
LEAST_UNCERTAINTY, MOST_UNCERTAINTY = 0.002, 2.0
Region = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class State:
    """Volumes (i, j, k) in the units of a `Problem`."""

    estimate: torch.Tensor
    uncertainty: torch.Tensor  # the expected size of each voxel's error
    start: torch.Tensor  # the TV estimate that the stages began with
    information: torch.Tensor  # log of how much the rays say about each voxel
    stage: int = 0

    @classmethod
    def first(cls, problem: Problem) -> "State":
        epochs = (6 if len(problem.data) <= 64 else 3) * (5 if _is_limited_arc(problem) else 1)
        start = minimize_tv(problem, epochs, strength=0.7, coarse_epochs=4 * epochs, description="Starting")
        information = problem.zeros()
        for views, projector in problem.pieces:
            information += projector.adjoint(problem.variance[views].float().reciprocal())
        edges = _local_range(start)
        uncertainty = (0.01 + 0.04 * start.clamp(max=1) + 0.2 * edges).clamp_(max=MOST_UNCERTAINTY)
        return cls(start, uncertainty, start, information.clamp_(min=0).log1p_())

    def features(self, correction: torch.Tensor, region: Region = (slice(None),) * 3) -> torch.Tensor:
        """The network's input (FEATURES, i, j, k) within `region`, stored channels last."""
        correction, uncertainty = correction[region], self.uncertainty[region]
        corrected = self.estimate[region] + correction
        channels = [
            GAIN * correction,
            0.5 * uncertainty.log() + 1.7,
            torch.asinh(2 * corrected - 1),
            torch.tanh(6 * (corrected - 1)),  # the main material, soft tissue in patients, at high contrast
            torch.asinh(0.5 * GAIN * (self.start[region] - self.estimate[region])),
            (correction / uncertainty).clamp_(-6, 6),
            0.4 * self.information[region] - 2.4,
            torch.full_like(correction, 1 / (1 + self.stage)),
        ]
        return torch.stack(channels, dim=-1).movedim(-1, 0)


def useful_stages(problem: Problem, most: int) -> int:
    """Dense scans settle after three stages. On limited arcs, where TV does more of the work, a third one drifts."""
    if _is_limited_arc(problem):
        return min(most, 2)
    is_dense = len(problem.data) >= max(0.75 * max(problem.grid.shape[:2]), 100)
    return min(most, 3) if is_dense else most


def _is_limited_arc(problem: Problem) -> bool:
    return Arc.of(problem.gantry.angles_rad).length < torch.pi


def _local_range(volume: torch.Tensor) -> torch.Tensor:
    """The largest difference of each voxel from a face neighbour."""
    largest = torch.zeros_like(volume)
    for axis in range(3):
        steps = F.pad(volume.diff(dim=axis).abs_(), (0, 0) * (2 - axis) + (1, 1))
        for side in 0, 1:
            torch.maximum(largest, steps.narrow(axis, side, volume.shape[axis]), out=largest)
    return largest
