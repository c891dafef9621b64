"""Solving within a memory budget: whole if that fits, or else in overlapping slabs along the rotation axis.

A solution on voxels twice as large comes first. Each slab then gets the detector rows that see it, less the projections
of the best estimate so far of everything else.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch

from cbctkit.errors import InputError
from cbctkit.geometry import Grid, Trajectory
from cbctkit.images import Scan, Volume
from cbctkit.memory import BUDGET_VARIABLE, budget_bytes
from cbctkit.progress import shown_by, track
from cbctkit.projection import Projector
from cbctkit.solvers.problem import Problem
from cbctkit.solvers.setup import Setup
from cbctkit.solvers.survey import binned_to

Solver = Callable[[Problem], torch.Tensor]
_OVERLAP = 16  # slices
_SLIGHT_TILT = 0.1  # steeper views tie the slabs together, so they get a second round
_BYTES_PER_VOXEL, _BYTES_PER_PIXEL = 60, 12  # of the hungriest solver
_COPIES_OF_VOLUME = 3  # that stay whole


def solve(setup: Setup, solver: Solver, *, share: float = 1.0) -> Volume:
    """Attenuation per mm on the user's grid. The work takes about `share` of the memory budget at most."""
    scan, grid = setup.scan, setup.working_grid
    room = share * budget_bytes(scan.data.device) - scan.data.nbytes
    if _bytes(grid, scan.data.numel()) <= room:
        return setup.volume(solver(setup.problem()))
    slabs = _slabs(grid, scan.trajectory, room - 4 * _COPIES_OF_VOLUME * math.prod(grid.shape))
    coarse = grid.resized(np.ceil(np.divide(grid.shape, 2)))
    rough = replace(setup, scan=binned_to(scan, coarse), grid=grid, working_grid=coarse)
    x = solve(rough, solver, share=share).data.div_(setup.typical_per_mm).contiguous()
    del rough
    tilts = scan.trajectory.normals @ grid.voxel_to_world[:3, 2] / grid.spacing_mm[2]
    for slab in track(slabs * (2 if np.abs(tilts).max() > _SLIGHT_TILT else 1), "Slabs"):
        with shown_by(None):
            _improve(x, slab, setup, solver)
    return setup.volume(x)


@dataclass(frozen=True, eq=False)
class _Slab:
    """`slices` of the last axis, as a `grid`. Each of `views` sees it within `rows` rows from its `first_rows` on."""

    slices: slice
    grid: Grid
    views: np.ndarray
    first_rows: np.ndarray
    rows: int

    @classmethod
    def of(cls, whole: Grid, slices: slice, trajectory: Trajectory) -> "_Slab":
        grid = whole.padded((0, 0, -slices.start), (0, 0, slices.stop - whole.shape[2]))
        _, row, depth = np.moveaxis(trajectory.world_to_pixel @ np.c_[grid.padded(1, 1).corners_mm, np.ones(8)].T, 1, 0)
        shadow, count = row / np.maximum(depth, 1e-6), trajectory.detector_shape[0]
        first, end = np.floor(shadow.min(axis=1)).clip(0, count), np.ceil(shadow.max(axis=1) + 1).clip(0, count)
        views, rows = np.flatnonzero(end > first), int((end - first).max())
        return cls(slices, grid, views, np.minimum(first[views], count - rows).astype(int), rows)

    def window(self, scan: Scan) -> Scan:
        cropped = scan.trajectory[self.views].padded(rows=(0, self.rows - scan.data.shape[1]))
        strips = [
            scan.data[view, first : first + self.rows] for view, first in zip(self.views, self.first_rows, strict=True)
        ]
        return Scan(torch.stack(strips), cropped.shifted(rows=self.first_rows))


def _improve(x: torch.Tensor, slab: _Slab, setup: Setup, solver: Solver) -> None:
    """Solves one slab of `x` anew, and fades it in over the middle of its overlap with the slab before."""
    if len(slab.views) < 2:
        return
    problem = Problem.of(slab.window(setup.scan), slab.grid, setup.typical_per_mm)
    before = x[..., slab.slices].clone()
    x[..., slab.slices] = 0
    whole = problem.grid.padded((0, 0, slab.slices.start), (0, 0, x.shape[2] - slab.slices.stop))
    problem.data.sub_(Projector(whole, problem.trajectory)(x))
    depth = torch.arange(before.shape[2], device=x.device) + (0.5 if slab.slices.start else _OVERLAP)
    x[..., slab.slices] = torch.lerp(before, solver(problem), (2 * depth / _OVERLAP - 0.5).clamp(0, 1))


def _slabs(grid: Grid, trajectory: Trajectory, room_bytes: float) -> list[_Slab]:
    """As few as fit."""
    columns, length = trajectory.detector_shape[1], grid.shape[2] - _OVERLAP
    for count in range(2, length // _OVERLAP + 1):
        starts = np.linspace(0, length, count + 1).round().astype(int).tolist()
        slabs = [_Slab.of(grid, slice(start, stop + _OVERLAP), trajectory) for start, stop in pairwise(starts)]
        if all(_bytes(slab.grid, len(slab.views) * slab.rows * columns) <= room_bytes for slab in slabs):
            return slabs
    raise InputError(
        f"Iterating on {' × '.join(map(str, grid.shape))} voxels does not fit in memory, even in slabs. "
        f"Choose a larger --voxel-mm or --method fdk, or raise {BUDGET_VARIABLE} if there is more memory."
    )


def _bytes(grid: Grid, pixels: int) -> int:
    return _BYTES_PER_VOXEL * math.prod(grid.shape) + _BYTES_PER_PIXEL * pixels
