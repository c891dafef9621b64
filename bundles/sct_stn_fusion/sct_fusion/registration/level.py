"""The two images at one resolution, and how they are compared.

Both are high-pass filtered, which removes shading. Their difference is modelled as noise whose variance changes from
place to place, so streaks and changed anatomy lower their own weight.
"""

from dataclasses import dataclass

import numpy as np
import torch

from cbctkit.geometry import Grid
from cbctkit.geometry.sampling import sample_at
from cbctkit.images import AIR_HU, Volume, resample, smooth
from sct_fusion.filters import local_mean, shrunk

LEVELS_MM = (14.0, 8.0, 4.0, 2.0)
_BRIGHTEST_HU = 1000.0  # metal must not outweigh anatomy
_OUTSIDE = -1e5
_NOISE_HU = 8.0
_DETAIL_VOXELS = 1.3
_RIM_MM = 8.0  # truncation makes the rim of the field bright or dark, like a bone or a skin
_WINDOW_VOXELS = 1.5


@dataclass(frozen=True, eq=False)
class Linearization:
    """Moving each point by d (mm, along the grid's axes) leaves `residual` - `gradient`·d, which counts by `weight`."""

    residual: torch.Tensor
    gradient: torch.Tensor
    weight: torch.Tensor


@dataclass(frozen=True, eq=False)
class Level:
    """`cbct` with its boolean `field` of view, and `ct` on a grid of its own."""

    cbct: Volume
    field: torch.Tensor
    ct: Volume

    @property
    def grid(self) -> Grid:
        return self.cbct.grid

    def details(self, ct_points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """High-pass CBCT, high-pass CT at `ct_points` (i, j, k, 3), the mask where both exist, and the CT itself."""
        warped = sample_at(self.ct.data[None], self.ct.grid, ct_points, fill=_OUTSIDE)[0]
        shared = self.field & (warped > _OUTSIDE)
        fixed, moving = high_pass(torch.stack([self.cbct.data, warped]), shared)
        return fixed, moving, shared, warped

    def linearize(self, ct_points: torch.Tensor, *, bony: bool = False) -> Linearization:
        """With `bony`, the CT's bones count far more than the rest."""
        fixed, moving, shared, warped = self.details(ct_points)
        contrast = (moving.abs().sum() / fixed.abs().sum().clamp(min=1)).clamp(0.2, 5)
        residual = contrast * fixed - moving
        weight = shrunk(shared) / (smooth(residual.square(), _WINDOW_VOXELS) + _NOISE_HU**2)
        gradient = torch.stack(torch.gradient(moving, spacing=self.grid.spacing_mm.tolist()))
        return Linearization(residual, gradient, weight * _boniness(warped) if bony else weight)

    def similarity(self, ct_points: torch.Tensor, *, bony: bool = False) -> float:
        """Correlation of the images' structure, lowered by the root of the share of the field that the CT misses."""
        fixed, moving, shared, warped = self.details(ct_points)
        emphasis = _boniness(warped).sqrt() if bony else 1.0
        fixed, moving = equalized(fixed) * emphasis, equalized(moving) * emphasis
        overlap = shared.sum() / self.field.sum().clamp(min=1)
        return float((fixed * moving).sum() / (fixed.norm() * moving.norm() + 1e-6) * overlap.sqrt())


def _boniness(ct: torch.Tensor) -> torch.Tensor:
    return 0.02 + smooth(((ct - 170) / 100).clamp(0, 1), 1.2)


def high_pass(images: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`images` less their local mean within `mask`; 0 outside it."""
    weight = mask.float()
    return (images - local_mean(images, weight, _DETAIL_VOXELS)) * weight


def equalized(detail: torch.Tensor) -> torch.Tensor:
    """A high-pass image with strong and weak edges brought to about the same amplitude."""
    return detail * (smooth(detail.square(), _WINDOW_VOXELS) + (4 * _NOISE_HU) ** 2).rsqrt()


def pyramid(cbct: Volume, field: Volume, planning_ct: Volume) -> list[Level]:
    """One level for each of `LEVELS_MM`, coarsest first. All CBCT grids divide the same box."""
    weight = field.with_data(shrunk(field.data > 0, (*np.round(_RIM_MM / field.grid.spacing_mm[:2]), 0)))
    weighted = cbct.with_data(cbct.data.clamp(AIR_HU, _BRIGHTEST_HU) * weight.data)
    ct = planning_ct.with_data(planning_ct.data.clamp(AIR_HU, _BRIGHTEST_HU))
    levels = []
    for voxel_mm in reversed(LEVELS_MM):
        grid = coarsened(weight.grid, voxel_mm)
        weight, weighted = resample(weight, grid, fill=0), resample(weighted, grid, fill=0)
        ct = resample(ct, coarsened(ct.grid, voxel_mm))
        blurred = local_mean(weighted.data / weight.data.clamp(min=1e-3), weight.data, 0.6)
        levels.append(Level(Volume(blurred, grid), weight.data > 0.6, ct.with_data(smooth(ct.data, 0.5))))
    return levels[::-1]


def coarsened(grid: Grid, voxel_mm: float) -> Grid:
    """The same box in voxels of about `voxel_mm`. No axis gets finer, or shorter than 6 voxels."""
    counts = np.where(grid.spacing_mm > 0.8 * voxel_mm, grid.shape, np.maximum(np.round(grid.size_mm / voxel_mm), 6))
    return grid.resized(np.minimum(counts, grid.shape))
