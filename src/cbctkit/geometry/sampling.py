"""Trilinear interpolation at world points."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike

from cbctkit.geometry.grid import Grid, transform_points
from cbctkit.geometry.separable import AxisMap, along_axes

_PARALLEL_VOXELS = 1e-4  # how far two lattices may drift apart and still count as parallel


def world_to_sampler(grid: Grid) -> np.ndarray:
    """The 4×4 affine from world points to the coordinates of `grid_sample(..., align_corners=False)`."""
    unit_box = Grid.centered(grid.shape, 2 / np.array(grid.shape))
    return (unit_box.voxel_to_world @ grid.world_to_voxel)[[2, 1, 0, 3]]


def sample_at(channels: torch.Tensor, grid: Grid, points: torch.Tensor, *, fill: float | None = None) -> torch.Tensor:
    """Values (channels, ...) of an image (channels, i, j, k) at world points (..., 3); differentiable in both.

    Points beyond the grid's outer faces get `fill`, or the nearest border value if that is `None`.
    """
    coordinates = transform_points(world_to_sampler(grid), points)
    values = sample(channels, coordinates)
    return values if fill is None else values.masked_fill(~is_inside(coordinates), fill)


def sample_on(channels: torch.Tensor, grid: Grid, target: Grid) -> torch.Tensor:
    """`sample_at` for all voxels of `target`, which is far quicker if the two grids are parallel."""
    values = sample_if_parallel(channels, grid, target)
    return sample_at(channels, grid, target.points(channels.device).to(channels)) if values is None else values


def sample_if_parallel(
    channels: torch.Tensor, grid: Grid, target: Grid, *, sigma_voxels: ArrayLike = 0, fill: float | None = None
) -> torch.Tensor | None:
    """`sample_on` after a Gaussian blur, or `None` unless each axis of `target` runs along one of `grid`."""
    new_to_old = grid.world_to_voxel @ target.voxel_to_world
    partners = np.abs(new_to_old[:3, :3]).argmax(axis=1)
    drift = np.abs(new_to_old[:3, :3]) * target.shape * (partners[:, None] != range(3))
    if len(set(partners)) < 3 or drift.max() > _PARALLEL_VOXELS:
        return None
    maps = [
        AxisMap(grid.shape[axis], target.shape[partner], new_to_old[axis, 3], new_to_old[axis, partner], sigma)
        for axis, (partner, sigma) in enumerate(zip(partners, np.broadcast_to(sigma_voxels, 3), strict=True))
    ]
    values = along_axes(maps, channels)
    if fill is not None:
        for axis, each in enumerate(maps, start=1):
            outside = np.flatnonzero(np.abs(each.positions + 0.5 - each.old / 2) > each.old / 2 + 1e-9)
            values.index_fill_(axis, torch.from_numpy(outside).to(values.device), fill)
    return values.permute(0, *(1 + partners.argsort()).tolist()).contiguous()


def sample(channels: torch.Tensor, coordinates: torch.Tensor) -> torch.Tensor:
    """`sample_at` for points (..., 3) that `world_to_sampler` has mapped already."""
    flat = coordinates.reshape(-1, 3)
    parts = 1 if flat.is_cuda else torch.get_num_threads()  # the CPU's sampler gives each thread one batch entry
    if spare := -len(flat) % parts:
        flat = F.pad(flat.T, (0, spare)).T
    batch = flat.reshape(parts, 1, 1, len(flat) // parts, 3)
    values = F.grid_sample(channels.expand(parts, *channels.shape), batch, padding_mode="border", align_corners=False)
    return values.transpose(0, 1).flatten(1)[:, : len(flat) - spare].reshape(len(channels), *coordinates.shape[:-1])


def is_inside(coordinates: torch.Tensor) -> torch.Tensor:
    """Whether sampler coordinates (..., 3) lie within the grid's outer faces."""
    x, y, z = (coordinates.abs() <= 1).unbind(dim=-1)
    return x & y & z
