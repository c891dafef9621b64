"""The lattice and the intensity scale on which the paper's networks work."""

import numpy as np
import torch

from cbctkit.geometry import Grid
from cbctkit.images import Volume, resample
from sct_fusion.intensity import rough_hu

HU_PER_UNIT = 500.0  # about one standard deviation of a CT; air is -1 and water 1


def to_units(hu: torch.Tensor) -> torch.Tensor:
    return hu / HU_PER_UNIT + 1


def to_hu(units: torch.Tensor) -> torch.Tensor:
    return (units - 1) * HU_PER_UNIT


def roughly_in_hu(cbct: Volume) -> Volume:
    """A CBCT of unknown scale gets its air at -1000 and its soft tissue at 0."""
    if cbct.unit != "arbitrary":
        return cbct.to_hu()
    scale, offset = rough_hu(cbct.data, torch.ones_like(cbct.data, dtype=torch.bool))
    return Volume(cbct.data * scale + offset, cbct.grid, "HU")


def upright(grid: Grid, voxel_mm: float | None) -> Grid:
    """A grid along the RAS axes over the same box: with `voxel_mm`, or else with the same voxels."""
    axes = np.abs(grid.voxel_to_world[:3, :3])
    spacing_mm = voxel_mm or (axes / grid.spacing_mm) @ grid.spacing_mm
    return Grid.centered(1, axes @ grid.shape, grid.center_mm).with_spacing(spacing_mm)


def downsampled(volume: Volume, grid: Grid, factor: int) -> Volume:
    """`volume` on `grid`, of which every `factor`-th voxel is kept without a filter."""
    data = resample(volume, grid).data[::factor, ::factor, ::factor].contiguous()
    return Volume(data, Grid(data.shape, grid.voxel_to_world @ np.diag([factor] * 3 + [1])), volume.unit)
