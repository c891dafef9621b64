"""Random smooth fields."""

import numpy as np
import torch

from cbctkit.geometry import Grid
from cbctkit.images import enlarged, smooth


def random_field(rng: np.random.Generator, grid: Grid, scale_mm: float, channels: int = 1) -> torch.Tensor:
    """Noise (channels, i, j, k) of unit variance, whose bumps are about `scale_mm` wide."""
    counts = np.minimum(np.ceil(3 * grid.size_mm / scale_mm).astype(int) + 1, grid.shape)
    noise = torch.from_numpy(rng.standard_normal((channels, *counts + 4), dtype=np.float32))
    noise = smooth(noise, 1.0)[:, 2:-2, 2:-2, 2:-2]
    return enlarged(noise * (4 * np.pi) ** 0.75, grid.shape)


def random_voxel(rng: np.random.Generator, mask: torch.Tensor) -> np.ndarray | None:
    """The index of one voxel of `mask`, or `None` if it is empty or nearly so."""
    tries = rng.integers(0, mask.shape, (2000, 3))
    hits = tries[mask.numpy()[tuple(tries.T)]]
    return hits[0] if len(hits) else None
