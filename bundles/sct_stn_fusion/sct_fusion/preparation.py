"""The CBCT and the planning CT on one working grid of about 2 mm, where all methods do their work."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from nibabel.orientations import inv_ornt_aff, io_orientation

from cbctkit.geometry import Alignment, Grid
from cbctkit.images import AIR_HU, Volume, resample
from sct_fusion.field_of_view import find_field_of_view
from sct_fusion.filters import quantile
from sct_fusion.intensity import Correction, fit_correction, rough_hu

_FINEST_MM = 1.7
_MARGIN_VOXELS = 4
_OUTSIDE = -1e5


@dataclass(frozen=True, eq=False)
class WorkingCbct:
    """`image` is the CBCT's value · `scale` + `offset`, in rough HU; it is air outside the boolean mask `field`."""

    image: Volume
    field: torch.Tensor
    scale: float
    offset: float

    @property
    def grid(self) -> Grid:
        return self.image.grid

    @property
    def field_volume(self) -> Volume:
        return Volume(self.field, self.grid)


@dataclass(frozen=True, eq=False)
class WorkingPair:
    """`ct` is the registered planning CT, valid in the mask `has_ct`; `corrected` is the CBCT after `correction`."""

    cbct: WorkingCbct
    ct: torch.Tensor
    has_ct: torch.Tensor
    correction: Correction
    corrected: torch.Tensor

    @property
    def channels(self) -> torch.Tensor:
        """The network's input (5, i, j, k)."""
        return torch.stack([self.cbct.image.data, self.corrected, self.ct, self.cbct.field, self.has_ct])


def working_cbct(cbct: Volume) -> WorkingCbct:
    """The measured part of `cbct`, whatever its unit and the order of its axes."""
    found = find_field_of_view(cbct)
    grid = _working_grid(cbct.grid, found)
    values = resample(cbct, grid, fill=float(cbct.data.min())).data
    field = _unmixed(resample(found, grid, fill=0, antialias=False).data > 0.7, values)
    scale, offset = rough_hu(values, field)
    return WorkingCbct(Volume(torch.where(field, values * scale + offset, AIR_HU), grid, "HU"), field, scale, offset)


def working_pair(cbct: WorkingCbct, planning_ct: Volume | None, alignment: Alignment | None) -> WorkingPair:
    """Bring the planning CT, if there is one, to the working grid, and correct the CBCT."""
    if planning_ct is None:
        ct = torch.full_like(cbct.image.data, _OUTSIDE)
    else:
        ct = resample(planning_ct, cbct.grid, alignment, fill=_OUTSIDE).data
    has_ct, ct = ct > _OUTSIDE, ct.clamp(min=AIR_HU)
    correction = fit_correction(cbct.image, cbct.field, ct, has_ct)
    return WorkingPair(cbct, ct, has_ct, correction, torch.where(cbct.field, correction(cbct.image.data), AIR_HU))


def _unmixed(field: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`field` without its outermost voxels on each side where they are darker than the next: mixed with padding."""
    values = values - quantile(values[field], 0.001)
    for axis, step, _ in itertools.product(range(3), (-1, 1), range(2)):
        edge = field & ~field.roll(step, axis)
        if values[edge].sum() < 0.85 * values[edge.roll(step, axis)].sum():
            field = field & ~edge
    return field


def _working_grid(lattice: Grid, field: Volume) -> Grid:
    """A box round `field`, with whole multiples of the lattice's voxels and its axes in the order nearest to RAS."""
    orientation = io_orientation(lattice.voxel_to_world)
    reordered = lattice.voxel_to_world @ inv_ornt_aff(orientation, lattice.shape)
    factors = np.ceil(_FINEST_MM / np.linalg.norm(reordered[:3, :3], axis=0))
    binned = np.diag([*factors, 1.0])
    binned[:3, 3] = (factors - 1) / 2
    return box_round(
        Grid((1, 1, 1), reordered @ binned), occupied(field.grid, field.data > 0).corners_mm, _MARGIN_VOXELS
    )


def binning(working: Grid, lattice: Grid) -> np.ndarray:
    """How many of the lattice's voxels make one working voxel, along each of the lattice's axes."""
    return np.abs(lattice.world_to_voxel @ working.voxel_to_world)[:3, :3].max(axis=1).round().astype(int)


def occupied(grid: Grid, mask: torch.Tensor) -> Grid:
    """The smallest box of `grid` that holds all of the boolean `mask`."""
    spans = [mask.any(dim=others).nonzero()[:, 0] for others in ((1, 2), (0, 2), (0, 1))]
    first, last = (np.array([int(span[end]) for span in spans]) for end in (0, -1))
    return grid.padded(-first, last + 1 - grid.shape)


def box_round(lattice: Grid, points_mm: np.ndarray, margin_voxels: int = 0) -> Grid:
    """The smallest box of `lattice`'s voxels, continued without end, that holds `points_mm` (n, 3) and a margin."""
    indices = np.round(np.c_[points_mm, np.ones(len(points_mm))] @ lattice.world_to_voxel[:3].T).astype(int)
    return lattice.padded(margin_voxels - indices.min(axis=0), indices.max(axis=0) + 1 + margin_voxels - lattice.shape)
