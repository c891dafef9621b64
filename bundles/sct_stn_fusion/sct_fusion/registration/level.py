"""The two images at one resolution, and how they are compared.

Both are high-pass filtered, which removes shading. Their difference is modelled as noise whose variance changes from
place to place, so streaks and changed anatomy lower their own weight.
"""

from dataclasses import dataclass

import numpy as np
import torch

from cbctkit.geometry import Alignment, Grid
from cbctkit.geometry.sampling import is_inside, sample
from cbctkit.images import AIR_HU, Volume, reduced, resample, smooth
from sct_fusion.filters import grown, local_mean, shrunk
from sct_fusion.tissues import body_mask

LEVELS_MM = (14.0, 8.0, 4.0, 2.0)
_BRIGHTEST_HU = 1000.0  # metal must not outweigh anatomy
_BONE_HU = 220.0
_NOISE_HU = 8.0
_DETAIL_VOXELS = 1.3
_RIM_MM = 8.0  # truncation makes the rim of the field bright or dark, like a bone or a skin
_WINDOW_VOXELS = 1.5
_CHANGE_HU = 200.0
_SHADING_MM = 25.0


@dataclass(frozen=True, eq=False)
class Linearization:
    """Moving each point by d (mm, along the grid's axes) leaves `residual` - `gradient`·d, which counts by `weight`."""

    residual: torch.Tensor
    gradient: torch.Tensor
    weight: torch.Tensor


@dataclass(frozen=True, eq=False)
class Level:
    """`cbct` with its boolean `field` of view; `ct` and its share of `bone` nearby, both on a grid of their own.

    Bone counts 1 + `emphasis` times as much as other tissue. A level that `is_exact` compares only the finest detail,
    away from both images' ends: it is less biased by blur and shading, but needs a close start.
    """

    cbct: Volume
    field: torch.Tensor
    ct: Volume
    bone: torch.Tensor
    voxel_mm: float  # of the CBCT before it was coarsened
    is_exact: bool = False

    @property
    def grid(self) -> Grid:
        return self.cbct.grid

    def warped(self, image: torch.Tensor, alignment: Alignment) -> tuple[torch.Tensor, torch.Tensor]:
        """Channels (c, ...) from the CT's grid on the CBCT's, and the mask where both images exist."""
        positions = alignment.sampler_points(self.grid, self.ct.grid, image.device)
        return sample(image, positions), self.field & is_inside(positions)

    def details(self, alignment: Alignment, emphasis: float = 0.0) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """High-pass CBCT, high-pass CT, and each voxel's importance, which is 0 unless both exist."""
        channels = torch.stack([self.ct.data, self.bone]) if emphasis else self.ct.data[None]
        warped, shared = self.warped(channels, alignment)
        if self.is_exact:
            shared = shrunk(shared, (0, 0, 1))
        fixed, moving = (finest if self.is_exact else high_pass)(torch.stack([self.cbct.data, warped[0]]), shared)
        return fixed, moving, shared * (1 + emphasis * warped[1]) if emphasis else shared.float()

    def linearize(self, alignment: Alignment, emphasis: float = 0.0) -> Linearization:
        fixed, moving, importance = self.details(alignment, emphasis)
        contrast = (moving.abs().sum() / fixed.abs().sum().clamp(min=1)).clamp(0.2, 5)
        residual = contrast * fixed - moving
        weight = importance * shrunk(importance > 0) / (smooth(residual.square(), _WINDOW_VOXELS) + _NOISE_HU**2)
        gradient = torch.stack(torch.gradient(moving + residual / 2, spacing=self.grid.spacing_mm.tolist()))
        return Linearization(residual, gradient, weight)

    def unchanged(self, warped_ct: torch.Tensor) -> torch.Tensor:
        """Near 1 where the images agree but for shading, and near 0 where only one shows gas, metal or a lesion."""
        difference = self.cbct.data - warped_ct
        limited = difference.clamp(-1.5 * _CHANGE_HU, 1.5 * _CHANGE_HU)
        difference -= local_mean(limited, self.field.float(), _SHADING_MM / self.grid.spacing_mm)
        return 1 / (1 + smooth(difference.square(), 1.0) / _CHANGE_HU**2)

    def mobile(self, matrix: np.ndarray) -> torch.Tensor:
        """1 in what slides with breathing: the organs that lie deep in the body and away from bone. Elsewhere 0."""
        per_mm = 1 / self.ct.grid.spacing_mm
        is_deep = smooth(body_mask(self.ct).float(), 20 * per_mm) > 0.9
        organs = is_deep & (smooth(self.bone, 6 * per_mm) < 0.15)
        return self.warped(smooth(organs.float(), 10 * per_mm)[None], Alignment(matrix))[0][0]

    def similarity(self, alignment: Alignment, emphasis: float = 0.0) -> float:
        """Correlation of the images' structure, lowered by the root of the share of the field that the CT misses."""
        fixed, moving, importance = self.details(alignment, emphasis)
        both = (equalized(torch.stack([fixed, moving])) * importance.sqrt()).flatten(1)
        overlap = importance.count_nonzero() / self.field.sum().clamp(min=1)
        return float(torch.cosine_similarity(both[0], both[1], dim=0) * overlap.sqrt())


def high_pass(images: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`images` less their local mean within `mask`; 0 outside it."""
    weight = mask.float()
    return (images - local_mean(images, weight, _DETAIL_VOXELS)) * weight


def finest(images: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """A steeper `high_pass`, of about the same amplitude."""
    return 2 * high_pass(high_pass(images, mask), mask)


def equalized(detail: torch.Tensor) -> torch.Tensor:
    """A high-pass image with strong and weak edges brought to about the same amplitude."""
    return detail * (smooth(detail.square(), _WINDOW_VOXELS) + (4 * _NOISE_HU) ** 2).rsqrt()


def pyramid(cbct: Volume, field: Volume, planning_ct: Volume) -> list[Level]:
    """One level for each of `LEVELS_MM`, coarsest first. All CBCT grids divide the same box."""
    weight = field.with_data(shrunk(field.data > 0, (*np.round(_RIM_MM / field.grid.spacing_mm[:2]), 0)))
    weighted = cbct.with_data(cbct.data.clamp(AIR_HU, _BRIGHTEST_HU) * weight.data)
    ct = planning_ct.with_data(planning_ct.data.clamp(AIR_HU, _BRIGHTEST_HU))
    cbct_voxel_mm = float(np.cbrt(cbct.grid.spacing_mm.prod()))
    levels: list[Level] = []
    for voxel_mm in reversed(LEVELS_MM):
        grid = coarsened(weight.grid, voxel_mm)
        weight, weighted = resample(weight, grid, fill=0), resample(weighted, grid, fill=0)
        ct = resample(ct, coarsened(ct.grid, voxel_mm))
        blurred = local_mean(weighted.data / weight.data.clamp(min=1e-3), weight.data, 0.6)
        bone = reduced(levels[-1].bone, ct.grid.shape) if levels else grown(ct.data > _BONE_HU).float()
        smoothed = ct.with_data(smooth(ct.data, 0.5))
        levels.append(Level(Volume(blurred, grid), weight.data > 0.6, smoothed, bone, cbct_voxel_mm))
    return levels[::-1]


def coarsened(grid: Grid, voxel_mm: float) -> Grid:
    """The same box in voxels of about `voxel_mm`. No axis gets finer, or shorter than 6 voxels."""
    counts = np.where(grid.spacing_mm > 0.8 * voxel_mm, grid.shape, np.maximum(np.round(grid.size_mm / voxel_mm), 6))
    return grid.resized(np.minimum(counts, grid.shape))
