"""The part of space that a scan sees."""

import numpy as np
import torch

from cbctkit.geometry import Gantry, Grid, Trajectory
from cbctkit.images import Volume

_MOST_DEFAULT_VOXELS = 512  # along one axis


def default_grid(trajectory: Trajectory, voxel_mm: float | None = None) -> Grid:
    """The box around the field of view. Voxels are as large as a pixel at the isocentre, up to 512 of them across."""
    gantry = Gantry(trajectory)
    along_axis = np.abs(gantry.axis)
    across_axis = np.sqrt(np.maximum(1 - along_axis**2, 0))
    size_mm = gantry.field_height_mm * along_axis + 2 * gantry.field_radius_mm * across_axis
    if voxel_mm is None:
        voxel_mm = max(gantry.pixel_mm.min(), size_mm.max() / _MOST_DEFAULT_VOXELS)
    return Grid.centered(1, size_mm, gantry.isocenter_mm).with_spacing(voxel_mm)


def seen_by(trajectory: Trajectory, points: torch.Tensor, *, any_column: bool = False) -> torch.Tensor:
    """Whether each view's detector sees each world point (n, 3): (views, n), as 0 or 1."""
    matrices = torch.tensor(trajectory.world_to_pixel).to(points)
    column, row, depth = (matrices[:, :, :3] @ points.T + matrices[:, :, 3:]).unbind(1)
    rows, columns = trajectory.detector_shape
    seen = (row - depth * (rows - 1) / 2).abs() < depth * rows / 2
    if not any_column:
        seen &= (column - depth * (columns - 1) / 2).abs() < depth * columns / 2
    return seen.float()


def coverage(trajectory: Trajectory, grid: Grid, *, most_voxels: int = 48) -> Volume:
    """The share of the views that see each place, on `grid` or a coarser grid over the same box."""
    coarse = grid.resized(np.minimum(grid.shape, most_voxels))
    views = trajectory[:: max(len(trajectory) // 32, 1)]
    return Volume(seen_by(views, coarse.points().reshape(-1, 3)).mean(dim=0).reshape(coarse.shape), coarse)
