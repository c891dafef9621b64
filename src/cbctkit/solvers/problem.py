"""A scan as a linear system without units, which all iterative methods solve."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from cbctkit.geometry import Gantry, Grid, Trajectory
from cbctkit.images import Scan
from cbctkit.projection import Projector
from cbctkit.solvers.noise import ray_variance
from cbctkit.solvers.redundancy import Arc

_VIEWS_PER_SUBSET = 6
_MOST_SUBSETS = 24
_PIECE_PIXELS = 2**25  # bounds the temporaries of a pass over the views


@dataclass(frozen=True, eq=False)
class Problem:
    """Find x on `grid` such that its projections along `trajectory` are `data`, whose noise has `variance`.

    The unit of length is about one voxel and the unit of x is the object's typical attenuation, so no setting of a
    solver depends on the scan's scale.
    """

    grid: Grid
    trajectory: Trajectory
    data: torch.Tensor
    variance: torch.Tensor

    @classmethod
    def of(cls, scan: Scan, grid: Grid, typical_per_mm: float) -> "Problem":
        voxel_mm = math.prod(grid.spacing_mm) ** (1 / 3)
        to_voxels = np.diag([1 / voxel_mm] * 3 + [1])
        data = (scan.data / (typical_per_mm * voxel_mm)).contiguous()
        return cls(grid.moved(to_voxels), scan.trajectory.moved(to_voxels), data, ray_variance(data))

    @cached_property
    def gantry(self) -> Gantry:
        return Gantry(self.trajectory)

    @property
    def arc_rad(self) -> float:
        """The angle about the axis that the views span."""
        return Arc.of(self.gantry.angles_rad).length

    @cached_property
    def typical_variance(self) -> float:
        """The variance of the rays through the object."""
        step = max(len(self.data) // 8, 1)
        mass = self.data[::step].clamp(min=1e-6)
        return float(mass.sum() / (mass / self.variance[::step]).sum())

    def subsets(self, count: int) -> list[tuple[slice, Projector]]:
        """`count` interleaved sets of views, each with its projector."""
        views = [slice(first, None, count) for first in range(min(count, len(self.data)))]
        return [(each, Projector(self.grid, self.trajectory[each])) for each in views]

    @cached_property
    def small_subsets(self) -> list[tuple[slice, Projector]]:
        """The subsets of a solver that steps after every few views."""
        return self.subsets(min(math.ceil(len(self.data) / _VIEWS_PER_SUBSET), _MOST_SUBSETS))

    @cached_property
    def pieces(self) -> list[tuple[slice, Projector]]:
        """As few subsets as memory allows."""
        return self.subsets(math.ceil(self.data.numel() / _PIECE_PIXELS))

    def zeros(self) -> torch.Tensor:
        return self.data.new_zeros(self.grid.shape)

    @property
    def coarse_grid(self) -> Grid:
        return self.grid.resized(np.ceil(np.divide(self.grid.shape, 2)))

    def coarser(self) -> "Problem":
        """The same box with voxels and pixels about twice as large."""
        bins = np.minimum(self.trajectory.detector_shape, 2).tolist()
        return Problem.of(Scan(self.data, self.trajectory).binned(*bins), self.coarse_grid, 1.0)
