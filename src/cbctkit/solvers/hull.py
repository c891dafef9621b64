"""Where an object can be, judged from the rays that cross only air."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from cbctkit.geometry import Gantry, Grid, Trajectory
from cbctkit.images import Scan
from cbctkit.projection import Projector

# Shares of the largest line integral. In a patient's scan they are about 0.7 and 1.5 mm of water.
_SURELY_AIR, _SURELY_MATTER = 0.002, 0.004
_HULL_VOXELS = 48**3
_HULL_VIEWS = 24
_MARGIN_VOXELS = 2
_LEAST_SAVING = 0.1


def visual_hull(is_air: torch.Tensor, trajectory: Trajectory, grid: Grid) -> torch.Tensor:
    """The voxels that at most one view shows to be air. Past its edge, a detector reads what its edge does."""
    rows, columns = trajectory.detector_shape
    to_positions = np.array([[2 / columns, 0, 1 / columns - 1], [0, 2 / rows, 1 / rows - 1], [0, 0, 1]])
    matrices = torch.tensor(to_positions @ trajectory.world_to_pixel, dtype=torch.float32).to(is_air.device)
    shadows = matrices[:, :, :3] @ grid.points(is_air.device).reshape(-1, 3).T + matrices[:, :, 3:]
    positions = (shadows[:, :2] / shadows[:, 2:].clamp(min=1e-3)).mT
    votes = F.grid_sample(is_air[:, None].float(), positions[:, None], "nearest", "border", align_corners=False)
    return votes.sum(dim=0).reshape(grid.shape) <= 1


def trimmed(grid: Grid, scan: Scan) -> Grid:
    """`grid` less the outer slices that `scan` shows to be air; or all of it, if any ray says otherwise."""
    coarse = grid.with_spacing(max((math.prod(grid.size_mm) / _HULL_VOXELS) ** (1 / 3), grid.spacing_mm.min()))
    peaks = _peaks(scan, coarse.spacing_mm[0])
    few = peaks[:: max(len(scan) // _HULL_VIEWS, 1)]
    hull = visual_hull(few.data < _SURELY_AIR, few.trajectory, coarse)
    if not hull.any():
        return grid
    margin = _MARGIN_VOXELS + coarse.spacing_mm / grid.spacing_mm
    box = grid.padded(*grid.padding_to_hold(coarse.points()[hull.cpu()].numpy(), margin).clip(max=0))
    if math.prod(box.shape) > (1 - _LEAST_SAVING) * math.prod(grid.shape):
        return grid
    cells = box.resized(box.with_spacing(coarse.spacing_mm).shape)
    passes_by = Projector(cells, peaks.trajectory)(peaks.data.new_ones(cells.shape)) == 0
    return box if (peaks.data * passes_by).max() < _SURELY_MATTER else grid


def _peaks(scan: Scan, pixel_mm: float) -> Scan:
    """The highest mean of 3 × 3 pixels in each block of about `pixel_mm`, over the highest of all.

    A mean over the whole block would hide a thin wire.
    """
    bins = np.clip(np.round(pixel_mm / Gantry(scan.trajectory).pixel_mm), 1, scan.data.shape[1:]).astype(int).tolist()
    peaks = torch.cat([F.max_pool2d(F.avg_pool2d(views, 3, 1, 1), bins) for views in scan.data.split(16)])
    return Scan(peaks / peaks.max().clamp(min=1e-12), scan.trajectory.binned(*bins))
