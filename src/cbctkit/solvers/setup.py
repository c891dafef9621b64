"""From a user's scan and grid to a `Problem`, and back.

An iterative method must explain everything that the rays cross. A quick, coarse reconstruction finds the object;
the grid is enlarged to hold it, and what still lies outside is subtracted from the projections. Air is left out.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from cbctkit.geometry import Gantry, Grid
from cbctkit.images import Scan, Volume, resample
from cbctkit.projection import Projector
from cbctkit.solvers.field import upright
from cbctkit.solvers.hull import trimmed
from cbctkit.solvers.problem import Problem
from cbctkit.solvers.survey import binned_to, survey

_OBJECT_LEVEL = 0.12  # of the typical attenuation
_FINEST_VOXEL = 0.6  # in pixels at the isocentre; finer grids are interpolated


@dataclass(frozen=True, eq=False)
class Setup:
    """`scan` is solved on `working_grid` (in mm), in units of `typical_per_mm`, to fill the user's `grid`."""

    scan: Scan
    grid: Grid
    working_grid: Grid
    typical_per_mm: float

    @classmethod
    def of(cls, scan: Scan, grid: Grid) -> "Setup":
        """The working grid's last axis is nearest to the rotation axis, and pixels are binned to about its voxels."""
        scan = upright(scan)
        gantry = Gantry(scan.trajectory)
        inner = grid.permuted(_axis_last(grid, gantry.axis))
        finest_mm = _FINEST_VOXEL * gantry.pixel_mm.min()
        if inner.spacing_mm.min() < finest_mm:
            inner = inner.with_spacing(np.maximum(inner.spacing_mm, finest_mm))
        scan = binned_to(scan, inner)
        rough = survey(scan, inner)
        typical = typical_attenuation(rough)
        working, holds_object = _enlarged(inner, rough, _OBJECT_LEVEL * typical)
        if holds_object:
            working = trimmed(working, scan)
        else:
            scan = _without_outside(scan, rough, working)
        return cls(scan, grid, working, typical)

    def problem(self) -> Problem:
        return Problem.of(self.scan, self.working_grid, self.typical_per_mm)

    def volume(self, x: torch.Tensor) -> Volume:
        """A solution of `problem`, as attenuation per mm on the user's grid."""
        return resample(Volume(x * self.typical_per_mm, self.working_grid, "1/mm"), self.grid, antialias=False)


def typical_attenuation(volume: Volume) -> float:
    """The value that half of the object's mass lies below."""
    values = volume.data.flatten().sort().values
    mass = values.cumsum(0)
    return max(float(values[(mass < mass[-1] / 2).sum()]), 1e-12)


def _axis_last(grid: Grid, axis: np.ndarray) -> list[int]:
    nearest = int(np.abs(axis @ grid.voxel_to_world[:3, :3] / grid.spacing_mm).argmax())
    return [other for other in range(3) if other != nearest] + [nearest]


def _enlarged(grid: Grid, rough: Volume, level: float) -> tuple[Grid, bool]:
    """`grid`, grown towards the object as far as a budget of voxels allows, and whether it now holds all of it."""
    points = rough.grid.points()[rough.data.cpu() > level].numpy()
    if not len(points):
        return grid, True
    needed = grid.padding_to_hold(points, 0.5 * rough.grid.spacing_mm / grid.spacing_mm).clip(min=0)
    voxels = math.prod(grid.shape)
    budget = max(min(3 * voxels, 2**25), 1.25 * voxels, 2**21)
    for share in np.linspace(1, 0, 21):
        enlarged = grid.padded(*np.floor(share * needed))
        if math.prod(enlarged.shape) <= budget:
            break
    return enlarged, bool(share == 1)


def _without_outside(scan: Scan, rough: Volume, grid: Grid) -> Scan:
    """The scan less the projections of what `rough` holds outside `grid`."""
    finer = resample(rough, rough.grid.resized(np.multiply(rough.grid.shape, 3)))
    inside = resample(Volume(rough.data.new_ones(1, 1, 1), grid.resized(1)), finer.grid, antialias=False)
    outside = Projector(finer.grid, scan.trajectory)(finer.data * (1 - inside.data))
    return scan.with_data(outside.neg_().add_(scan.data))
