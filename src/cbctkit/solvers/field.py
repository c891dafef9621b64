"""The part of space that a scan sees."""

import numpy as np
import torch

from cbctkit.geometry import Gantry, Grid, Trajectory
from cbctkit.images import Scan, Volume, enlarged

_MOST_DEFAULT_VOXELS = 512  # along one axis
_CUT_LEVEL = 0.1  # an edge of the detector that reads this share of the peak cuts the object
_LEAST_SHARE = 0.25  # of the views that see the best-seen place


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


def upright(scan: Scan) -> Scan:
    """The same scan, with the fan spreading over the detector's columns."""
    if Gantry(scan.trajectory).is_transposed:
        return Scan(scan.data.transpose(1, 2), scan.trajectory.transposed())
    return scan


def share_between_rows(trajectory: Trajectory, view_shares: np.ndarray, like: Volume) -> torch.Tensor:
    """For each voxel of `like`, the sum of `view_shares` over the views that have it between top and bottom row."""
    coarse = like.grid.resized(np.minimum(like.grid.shape, 32))
    step = max(len(trajectory) // 64, 1)
    seen = seen_by(trajectory[::step], coarse.points(like.data.device).reshape(-1, 3), any_column=True)
    shares = torch.tensor(np.add.reduceat(view_shares, range(0, len(trajectory), step))).to(seen)
    return enlarged((shares @ seen).reshape(coarse.shape), like.grid.shape)


def edge_levels(scan: Scan) -> tuple[float, float]:
    """How much of the object an upright scan cuts off, sideways and at the ends: its edges' share of its peak.

    Of a half-fan, only the wide side counts.
    """
    peak = scan.data[:, ::2, ::2].max().clamp(min=1e-12)
    sides = scan.data[:, :, [0, -1]].mean(dim=1).amax(dim=0) / peak
    reach = np.abs(Gantry(scan.trajectory).fan_edges_rad)
    ends = scan.data[:, [0, -1]].mean(dim=2).max() / peak
    return max(float(sides[(reach > 0.9 * reach.max()).tolist()].max()), 0.0), max(float(ends), 0.0)


def within_field(volume: Volume, scan: Scan) -> Volume:
    """Where the object leaves the field of view, the volume is set to 0 outside that field, as scanners do."""
    scan = upright(scan)
    sideways, ends = edge_levels(scan)
    data, gantry = volume.data, Gantry(scan.trajectory)
    if sideways > _CUT_LEVEL:
        to_axis = np.eye(4)
        to_axis[:3] = np.linalg.svd(gantry.axis[None])[2] @ np.column_stack([np.eye(3), -gantry.isocenter_mm])
        _, *across_axis = volume.grid.moved(to_axis).points(data.device).unbind(-1)
        data = data * (torch.hypot(*across_axis) <= gantry.field_radius_mm)
    if ends > _CUT_LEVEL:
        share = share_between_rows(scan.trajectory, np.ones(len(scan)), volume)
        data = data * (share >= _LEAST_SHARE * share.max())
    return volume.with_data(data)
