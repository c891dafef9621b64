"""Smoothing, and moving volumes between grids."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike

from cbctkit.geometry import Alignment, Grid
from cbctkit.geometry.sampling import sample_at
from cbctkit.images.volume import AIR_HU, Volume

_SLAB_VOXELS = 2**21  # bounds the memory that sample positions take


def smooth(data: torch.Tensor, sigma_voxels: ArrayLike) -> torch.Tensor:
    """Gaussian blur of the last three axes, renormalised at the borders; `sigma_voxels` is one number or three."""
    for axis, sigma in zip((-3, -2, -1), np.broadcast_to(sigma_voxels, 3), strict=True):
        if sigma > 0.1:
            # A dense matrix product beats a 1D convolution at these lengths, whatever the width.
            index = torch.arange(data.shape[axis], device=data.device, dtype=data.dtype)
            distance = (index[:, None] - index).abs() / float(sigma)
            kernel = torch.exp(-0.5 * distance.clamp(max=4) ** 2) * (distance < 4)
            kernel /= kernel.sum(dim=1, keepdim=True)
            data = data @ kernel.T if axis == -1 else (kernel @ data.flatten(axis + 1)).reshape(data.shape)
    return data


def second_difference(data: torch.Tensor, weights: ArrayLike) -> torch.Tensor:
    """The sum of the second differences along the last three axes, each times its weight, with flat borders."""
    result = torch.zeros_like(data)
    for axis, weight in zip((-3, -2, -1), np.broadcast_to(weights, 3).tolist(), strict=True):
        if weight:
            steps = data.diff(dim=axis)
            result.narrow(axis, 0, steps.shape[axis]).add_(steps, alpha=weight)
            result.narrow(axis, 1, steps.shape[axis]).sub_(steps, alpha=weight)
    return result


def resample(
    volume: Volume, grid: Grid, alignment: Alignment | None = None, *, fill: float | None = None, antialias: bool = True
) -> Volume:
    """`volume` on `grid`, trilinear. `alignment` maps points of `grid` to points of `volume`.

    Space outside the volume gets `fill`, by default air. With `antialias`, axes that get coarser are blurred first.
    """
    if alignment is None and volume.grid.matches(grid):
        return Volume(volume.data, grid, volume.unit)
    alignment = alignment or Alignment()
    if fill is None:
        fill = AIR_HU if volume.unit == "HU" else 0.0
    data = volume.data
    if antialias:
        new_to_old = (volume.grid.world_to_voxel @ alignment.matrix @ grid.voxel_to_world)[:3, :3]
        coarsening = np.linalg.norm(new_to_old, axis=1)
        data = smooth(data, 0.4 * np.sqrt(np.maximum(coarsening**2 - 1, 0)))
    result = data.new_empty(grid.shape)
    thickness = math.ceil(_SLAB_VOXELS / math.prod(grid.shape[1:]))
    for start in range(0, grid.shape[0], thickness):
        slab = grid.padded((-start, 0, 0), (min(start + thickness - grid.shape[0], 0), 0, 0))
        points = alignment(slab.points(data.device))
        result[start : start + thickness] = sample_at(data[None], volume.grid, points, fill=fill)[0]
    return Volume(result, grid, volume.unit)
