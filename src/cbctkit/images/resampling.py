"""Smoothing, and moving volumes between grids."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike

from cbctkit.geometry import Alignment, Grid
from cbctkit.geometry.sampling import is_inside, sample, sample_if_parallel
from cbctkit.geometry.separable import AxisMap, along_axes
from cbctkit.images.volume import AIR_HU, Volume

_SLAB_VOXELS = 2**21  # bounds the memory that sample positions take


def smooth(data: torch.Tensor, sigma_voxels: ArrayLike) -> torch.Tensor:
    """Gaussian blur of the last three axes, renormalised at the borders; `sigma_voxels` is one number or three."""
    axes = zip(data.shape[-3:], np.broadcast_to(sigma_voxels, 3).tolist(), strict=True)
    maps = (AxisMap(count, count, sigma=sigma) for count, sigma in axes)
    return along_axes([each if each.blurs else None for each in maps], data)


def enlarged(data: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Trilinear interpolation to a finer division of the same box."""
    return along_axes(list(map(AxisMap.dividing, data.shape[-3:], shape)), data)


def reduced(data: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Tent-weighted means on a coarser division of the same box: the normalised transpose of `enlarged`."""
    return along_axes(list(map(partial(AxisMap.dividing, averaging=True), shape, data.shape[-3:])), data)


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
    target = grid.moved(alignment.matrix)
    coarsening = np.linalg.norm((volume.grid.world_to_voxel @ target.voxel_to_world)[:3, :3], axis=1)
    sigma_voxels = 0.4 * np.sqrt(np.maximum(coarsening**2 - 1, 0)) * antialias
    if alignment.displacement is None:
        values = sample_if_parallel(volume.data[None], volume.grid, target, sigma_voxels=sigma_voxels, fill=fill)
        if values is not None:
            return Volume(values[0], grid, volume.unit)
    data, result = smooth(volume.data[None], sigma_voxels), volume.data.new_empty(grid.shape)
    thickness = math.ceil(_SLAB_VOXELS / math.prod(grid.shape[1:]))
    for start in range(0, grid.shape[0], thickness):
        slab = grid.padded((-start, 0, 0), (min(start + thickness - grid.shape[0], 0), 0, 0))
        coordinates = alignment.sampler_points(slab, volume.grid, data.device)
        result[start : start + thickness] = torch.where(is_inside(coordinates), sample(data, coordinates)[0], fill)
    return Volume(result, grid, volume.unit)
