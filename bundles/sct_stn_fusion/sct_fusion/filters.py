"""Neighbourhood operations on tensors (..., i, j, k)."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike

from cbctkit.images import smooth


def local_mean(data: torch.Tensor, weight: torch.Tensor, sigma_voxels: ArrayLike) -> torch.Tensor:
    """Gaussian mean of `data` with each voxel counted by `weight`; 0 where there is none nearby."""
    return smooth(data * weight, sigma_voxels) / smooth(weight, sigma_voxels).clamp(min=1e-4)


def grown(mask: torch.Tensor, voxels: ArrayLike = 1) -> torch.Tensor:
    """A boolean mask dilated by a box that reaches `voxels` along each axis."""
    for axis, reach in zip((-3, -2, -1), np.broadcast_to(voxels, 3), strict=True):
        source, mask = mask, mask.clone()
        for shift in range(1, min(int(reach) + 1, mask.shape[axis])):
            kept = mask.shape[axis] - shift
            mask.narrow(axis, 0, kept).logical_or_(source.narrow(axis, shift, kept))
            mask.narrow(axis, shift, kept).logical_or_(source.narrow(axis, 0, kept))
    return mask


def shrunk(mask: torch.Tensor, voxels: ArrayLike = 1) -> torch.Tensor:
    """A boolean mask eroded by a box. The array's faces do not erode it."""
    return ~grown(~mask, voxels)


def spanned(mask: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """Voxels that lie between two of `mask` along any of `axes`."""
    between = mask
    for axis in axes:
        before = mask.cumsum(axis, dtype=torch.int16)
        between = between | ((before > 0) & (before < before.narrow(axis, -1, 1)))
    return between


def interpolation_matrices(old_shape: ArrayLike, new_shape: ArrayLike, device: torch.device) -> list[torch.Tensor]:
    """For each axis, the matrix (new, old) of linear interpolation between two divisions of one box."""
    return [
        F.interpolate(torch.eye(int(old), device=device)[None], int(new), mode="linear")[0].T
        for old, new in zip(np.asarray(old_shape), np.asarray(new_shape), strict=True)
    ]


def along_axes(matrices: list[torch.Tensor], data: torch.Tensor) -> torch.Tensor:
    """Multiply each of the last three axes by its matrix (new, old)."""
    first, second, third = matrices
    data = (first @ data.flatten(-2)).unflatten(-1, data.shape[-2:])
    return second @ data @ third.T


def enlarged(data: torch.Tensor, shape: ArrayLike) -> torch.Tensor:
    """Trilinear interpolation to a finer division of the same box."""
    return along_axes(interpolation_matrices(data.shape[-3:], shape, data.device), data)


def reduced(data: torch.Tensor, shape: ArrayLike) -> torch.Tensor:
    """Tent-weighted means on a coarser division of the same box: the normalised transpose of `enlarged`."""
    matrices = interpolation_matrices(shape, data.shape[-3:], data.device)
    return along_axes([(matrix / matrix.sum(dim=0)).T for matrix in matrices], data)


def quantile(values: torch.Tensor, share: float) -> float:
    """A quantile of a 1D tensor, from at most 100,000 evenly spaced entries."""
    return float(values[:: len(values) // 100_000 + 1].quantile(share))
