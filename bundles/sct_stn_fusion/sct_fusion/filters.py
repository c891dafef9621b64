"""Neighbourhood operations on tensors (..., i, j, k)."""

import numpy as np
import torch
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


def quantile(values: torch.Tensor, share: float) -> float:
    """A quantile of a 1D tensor, from at most 100,000 evenly spaced entries."""
    return float(values[:: len(values) // 100_000 + 1].quantile(share))
