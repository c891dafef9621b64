"""Building blocks of phantoms."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike


def log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def ellipsoid_depth(points: torch.Tensor, center: ArrayLike, radii: ArrayLike, power: float = 2.0) -> torch.Tensor:
    """Roughly how deep points (3, ...) lie inside a superellipsoid; negative outside. An infinite radius is allowed."""
    radii = np.broadcast_to(radii, 3)
    terms = [
        ((coordinate - float(middle)) / float(radius)).abs_().pow_(power)
        for coordinate, middle, radius in zip(points, np.broadcast_to(center, 3), radii, strict=True)
    ]
    return (1 - (terms[0] + terms[1] + terms[2]).pow_(1 / power)) * float(radii.min())


def inside(depth: torch.Tensor, edge: float) -> torch.Tensor:
    """The share of each voxel that is inside a shape, for a boundary `edge` wide."""
    return (depth / edge + 0.5).clamp_(0, 1)


def smooth_noise(
    shape: tuple[int, ...], knots: ArrayLike, random: np.random.Generator, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """A random field of about unit variance, with `knots` independent values along each axis."""
    values = torch.tensor(random.normal(size=np.broadcast_to(knots, 3) + 2), dtype=torch.float32, device=device)
    rounded = F.avg_pool3d(F.interpolate(values[None, None], scale_factor=3, mode="trilinear"), 3, 1)
    return 2.2 * F.interpolate(rounded, shape, mode="trilinear")[0, 0]
