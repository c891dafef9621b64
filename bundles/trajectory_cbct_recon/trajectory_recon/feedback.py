"""What the projections still hold that an estimate does not explain, as an image."""

import numpy as np
import torch

from cbctkit.images import enlarged, smooth
from cbctkit.projection import Projector
from cbctkit.solvers.fdk import ramp_spectrum
from cbctkit.solvers.problem import Problem
from cbctkit.solvers.redundancy import Arc

_MOST_GAIN = 3.0  # for the detail that only one view sees
_MISFIT_SHARE = 0.4
_MAP_VIEWS = 48
_MAP_VOXELS = 48  # along one axis


class Feedback:
    """The filtered back-projection of the residual, with noisy rays weighted down.

    `maps` (3, i, j, k) say how good that image is at each voxel: the log of its noise, the log of the views that see
    the voxel over the grid's width, and how much one direction outweighs the others (0 to 1).
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, width = problem, max(problem.grid.shape[:2])
        self.variance = problem.variance.clone()
        self.least_variance = 0.25 * problem.typical_variance + 5e-4 * width
        self.view_weights = self._view_weights(slice(None))
        self.length = -(-2 * problem.data.shape[2] // 32) * 32
        pixel, arc = problem.gantry.pixel_mm[1], min(problem.arc_rad, np.pi)
        frequency = torch.fft.rfftfreq(self.length) / pixel
        level_off = (1 + (frequency * arc * width / (_MOST_GAIN * len(problem.data))) ** 2).rsqrt()
        antialias = torch.exp(-(np.pi**2) / 3 * max(1 - pixel**2, 0) * frequency**2)
        self.response = (ramp_spectrum(self.length, "ramp") / pixel * level_off * antialias).to(problem.data)
        fields = [enlarged(field, problem.grid.shape).half() for field in self._fields()]
        self.gain, self.maps = fields[0], torch.stack(fields[1:])

    def __call__(self, estimate: torch.Tensor) -> torch.Tensor:
        """The image. It also sets `variance` to each ray's noise, or to its misfit where that is larger.

        Without that, motion or a wrong geometry would make the stages invent ever stronger structures.
        """
        image = torch.zeros_like(estimate)
        for views, projector in self.problem.pieces:
            residual, trust = projector(estimate).neg_().add_(self.problem.data[views]), self._trust(views)
            misfit = _MISFIT_SHARE * smooth(residual.square(), (0, 1.5, 1.5))
            self.variance[views] = torch.maximum(self.problem.variance[views], misfit)
            rows = torch.fft.irfft(torch.fft.rfft(residual.mul_(trust), self.length).mul_(self.response), self.length)
            image += projector.backproject(trust.mul_(self.view_weights[views]).mul_(rows[..., : trust.shape[2]]))
        return image.mul_(self.gain).half()

    def _trust(self, views: slice) -> torch.Tensor:
        return (self.problem.variance[views].float() / self.least_variance + 1).rsqrt_()

    def _view_weights(self, views: slice) -> torch.Tensor:
        """The angle (views, 1, 1) that each stands for, at most π in all, over its squared magnification."""
        gantry = self.problem.gantry
        arc = Arc.of(gantry.angles_rad[views])
        shrinking = (gantry.depths_mm / gantry.trajectory.source_detector_mm)[views]
        return self.problem.data.new_tensor(arc.widths * min(1, np.pi / arc.length) * shrinking**2)[:, None, None]

    def _fields(self) -> list[torch.Tensor]:
        """The image's gain and the `maps`, on a coarse grid and from some of the views."""
        problem, grid = self.problem, self.problem.grid
        views = slice(None, None, -(-len(problem.data) // _MAP_VIEWS))
        coarse = grid.resized(np.minimum(np.ceil(np.divide(grid.shape, 2)), _MAP_VOXELS))
        spread = Projector(coarse, problem.trajectory[views]).backproject
        angles, trust = self._view_weights(views), self._trust(views).square_()
        weights = angles * trust
        doubled = 2 * weights.new_tensor(problem.gantry.angles_rad[views])[:, None, None]
        seen, total = spread(angles.expand_as(trust)) / np.pi, spread(weights) + 1e-6
        gain = np.pi * seen / seen.clamp(min=0.5) / total
        variance = spread(weights * trust * problem.variance[views]) * np.pi / len(problem.data)
        noise = gain * (variance * self.response.square().mean()).sqrt()
        lopsidedness = torch.hypot(spread(weights * doubled.cos()), spread(weights * doubled.sin())) / total
        density = seen * len(problem.data) / max(grid.shape[:2])
        return [gain.clamp(max=1e3), (noise + 0.003).log(), (density + 0.02).log(), lopsidedness]
