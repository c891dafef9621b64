"""Trilinear interpolation at world points."""

import numpy as np
import torch
import torch.nn.functional as F

from cbctkit.geometry.grid import Grid, transform_points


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
