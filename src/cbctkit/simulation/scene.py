"""From an object to a scan of it and the truth to compare with."""

from pathlib import Path

import numpy as np
import torch.nn.functional as F

from cbctkit.errors import InputError
from cbctkit.geometry import Grid, Scanner, make_orbit
from cbctkit.images import Scan, Volume, resample
from cbctkit.simulation.acquisition import IDEAL, Physics, acquire
from cbctkit.simulation.meshes import mesh_object

_MESH_GRID = Grid.centered(128, 0.5)
_MOST_TRUTH_VOXELS = 256  # along one axis, by default


def simulate(
    source: Volume | str | Path,
    *,
    orbit: str = "circle",
    views: int = 128,
    physics: Physics = IDEAL,
    voxel_mm: float | None = None,
    field: float = 1.0,
    seed: int = 0,
) -> tuple[Scan, Volume]:
    """A scan of a volume (HU or 1/mm) or of a mesh file, and the true attenuation per mm.

    The scanner is centred on the object and fitted to it; a `field` below 1 truncates it. The truth keeps the
    volume's grid (up to 256 voxels across) unless `voxel_mm` is given. Rays cross a grid twice as fine as the truth's.
    """
    grid = source.grid if isinstance(source, Volume) else _MESH_GRID
    if voxel_mm is not None:
        grid = grid.with_spacing(voxel_mm)
    elif max(grid.shape) > _MOST_TRUTH_VOXELS:
        grid = grid.with_spacing(np.maximum(grid.spacing_mm, grid.size_mm.max() / _MOST_TRUTH_VOXELS))
    placement = np.eye(4)
    placement[:3, 3] = grid.center_mm
    trajectory = make_orbit(orbit, fitted_scanner(grid, field=field), views).moved(placement)
    fine_grid = grid.resized(np.multiply(grid.shape, 2))
    if isinstance(source, Volume):
        fine = resample(source.to_attenuation(), fine_grid)
    else:
        fine = mesh_object(source, fine_grid, seed)
    return acquire(fine, trajectory, physics, seed), halved(fine)


def fitted_scanner(
    grid: Grid, *, field: float = 1.0, pixel_voxels: float = 1.0, distance: float = 2.5, height: float = 1.0
) -> Scanner:
    """A scanner whose field of view is `field` times the grid's width, and `height` times what its length needs.

    At the isocentre a pixel is `pixel_voxels` voxels wide. The source is `distance` grid widths away.
    """
    if not 0 < field <= 2:
        raise InputError(f"The field of view must be above 0 and at most 2 times the object's width, but is {field}.")
    size_mm = np.abs(grid.voxel_to_world[:3, :3]) @ grid.shape
    width_mm, pixel_mm = size_mm[:2].max(), pixel_voxels * grid.spacing_mm.min()
    source_mm = distance * max(width_mm, size_mm[2] / 2)
    radius_mm = field * width_mm / 2
    columns = 2 * radius_mm / np.sqrt(1 - (radius_mm / source_mm) ** 2) / pixel_mm
    rows = height * size_mm[2] * source_mm / (source_mm - width_mm / 2) / pixel_mm
    return Scanner((int(np.ceil(rows)), int(np.ceil(columns))), 1.5 * pixel_mm, source_mm, 1.5 * source_mm)


def halved(volume: Volume) -> Volume:
    """The means of blocks of 2×2×2 voxels; the shape must be even."""
    data = F.avg_pool3d(volume.data[None], 2)[0]
    return Volume(data, volume.grid.resized(data.shape), volume.unit)
