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
    flat = coordinates.reshape(1, 1, 1, -1, 3)
    values = F.grid_sample(channels[None], flat, padding_mode="border", align_corners=False)
    values = values.reshape(len(channels), *points.shape[:-1])
    return values if fill is None else values.masked_fill(coordinates.abs().amax(dim=-1) > 1, fill)
