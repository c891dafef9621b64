"""All the geometry that the kernels need, as one small float32 table per view."""

import itertools

import numpy as np
import torch

from cbctkit.geometry import Grid, Trajectory


def ray_table(grid: Grid, trajectory: Trajectory) -> np.ndarray:
    """(views, 3, 7). For each axis: the source in voxels, then `pixel_to_ray` in voxels, then `pixel_to_ray` in mm."""
    in_voxels = trajectory.moved(grid.world_to_voxel)
    parts = [in_voxels.sources[:, :, None], in_voxels.pixel_to_ray, trajectory.pixel_to_ray]
    return np.concatenate(parts, axis=2, dtype=np.float32)


def voxel_table(grid: Grid, trajectory: Trajectory) -> np.ndarray:
    """(views, 3, 4), from (i, j, k, 1) to w·(column, row, 1), where 1/w is the voxel's magnification."""
    return (trajectory.world_to_pixel @ grid.voxel_to_world).astype(np.float32)


def drivers(rays: np.ndarray, detector_shape: tuple[int, ...]) -> list[tuple[tuple[int, ...], np.ndarray]]:
    """For each axis that may be some ray's steepest: the order of axes that puts it first, and the views concerned."""
    rows, columns = detector_shape
    corners = np.array(list(itertools.product((-0.5, columns - 0.5), (-0.5, rows - 0.5), [1])))
    directions = rays[:, :, 1:4] @ corners.T  # (views, axis, corner)
    # An axis is ruled out if another is steeper at all four corners, since the rays between are their mixtures.
    rivals = (directions * np.sign(directions[:, :, :1]))[:, None]
    beaten = (rivals > 1.001 * np.abs(directions)[:, :, None]).all(axis=3).any(axis=2)
    orders = [(0, 1, 2), (1, 0, 2), (2, 0, 1)]
    return [(order, np.flatnonzero(~out)) for order, out in zip(orders, beaten.T, strict=True) if not out.all()]


def lined_up(matrices: np.ndarray, projections: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
    """A voxel table and its projections, transposed if that makes lines of voxels run along detector rows."""
    column_motion, row_motion, _ = np.abs(matrices[:, :, 2]).sum(axis=0)
    if column_motion >= row_motion:
        return matrices, projections
    return np.ascontiguousarray(matrices[:, [1, 0, 2]]), projections.transpose(-1, -2)
