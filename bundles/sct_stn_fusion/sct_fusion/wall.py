"""Where the CBCT's field of view hands over to the planning CT."""

import math

import numpy as np
import torch
from scipy import ndimage

from cbctkit.geometry import Grid
from cbctkit.images import AIR_HU, Volume, enlarged, smooth
from sct_fusion.filters import grown, local_mean, shrunk
from sct_fusion.preparation import WorkingPair
from sct_fusion.tissues import body_mask, lung_mask

BRIGHT_RIM_MM, _DARK_RIM_MM = 10.0, 22.0
_TAPER = 0.6  # mm of lost tissue for each mm further from the cut
_BODY_WALL_MM, _DEEP_MM = 30.0, 20.0
_GAS_HU, _CHANGED_HU, _BONE_HU = -400.0, 250.0, 200.0


def say_of_field(pair: WorkingPair, hu: torch.Tensor) -> torch.Tensor:
    """How much (0 to 1) `hu`, which was made for the CBCT's field, counts against the planning CT round it."""
    planned = body_mask(Volume(pair.ct, pair.cbct.grid, "HU"))
    feather = _feather(pair)
    gas = _changed_gas(pair, hu, planned, trusted=feather > 0.9)
    return torch.maximum(feather * (1 - _undercut(pair, hu, planned)), gas)


def _feather(pair: WorkingPair) -> torch.Tensor:
    """Rises within a voxel or two of the field's edge, but across the rim where the wall cuts through the patient.

    Truncation spoils the CBCT there, and a sudden change of source would show as a seam.
    """
    field, spacing_mm = pair.cbct.field.float(), pair.cbct.grid.spacing_mm
    edge = (2.1 * smooth(field, (*(1.5 / spacing_mm[:2]), 0.8)) - 1).clamp(0, 1)
    in_plane = (*(0.7 * BRIGHT_RIM_MM / spacing_mm[:2]), 0)
    wall = ((smooth(field, in_plane) - 0.6) / 0.35).clamp(0, 1) ** 2
    cut = (3 * local_mean((pair.ct > -500).float(), 1 - field, in_plane)).clamp(max=1)
    return field * torch.where(pair.has_ct, edge * (1 - cut * (1 - wall)), 1.0)


def _changed_gas(pair: WorkingPair, hu: torch.Tensor, planned: torch.Tensor, trusted: torch.Tensor) -> torch.Tensor:
    """Where (0 to 1) gas has come or gone, which counts right up to the field's wall.

    A dark rim mimics gas, so a pocket must lie deep in the `planned` body and reach into the `trusted` field.
    """
    grid, field = pair.cbct.grid, pair.cbct.field
    changed = (torch.minimum(hu, pair.ct) < _GAS_HU) & ((hu - pair.ct).abs() > _CHANGED_HU) & (hu < _BONE_HU)
    changed &= field & shrunk(planned, (*np.ceil(_DEEP_MM / grid.spacing_mm[:2]), 0))
    changed &= ~grown(lung_mask(Volume(pair.ct, grid, "HU"), planned), 3)  # a diaphragm would show a step
    reached = changed & trusted
    for _ in range(math.ceil(1.5 * BRIGHT_RIM_MM / grid.spacing_mm[:2].min())):
        reached = grown(reached) & changed
    return (2 * smooth(grown(reached).float(), 0.7) - 1).clamp(0, 1).maximum(reached) * field


def _undercut(pair: WorkingPair, hu: torch.Tensor, planned: torch.Tensor) -> torch.Tensor:
    """Where (0 to 1) `hu` lacks the planning CT's outer tissue so near a cut wall that the outline could not rejoin it.

    A dark rim looks like lost weight. Either would leave a notch beside the CT that fills in outside the field,
    so the loss may only deepen gradually with the distance from there.
    """
    grid, field = pair.cbct.grid, pair.cbct.field
    cut = planned & ~field & field.any(dim=1, keepdim=True).any(dim=0, keepdim=True)
    if not cut.any():
        return torch.zeros_like(hu)
    open_air = grown(field & ~body_mask(Volume(hu.masked_fill(~field, AIR_HU), grid, "HU")), (2, 2, 0))
    under_skin_mm = _distance_mm(~planned & pair.has_ct, grid)
    allowed_mm = _TAPER * (_distance_mm(cut, grid) - _DARK_RIM_MM)
    too_deep = ((under_skin_mm - allowed_mm) / 2 + 0.5).clamp(0, 1) * (under_skin_mm < _BODY_WALL_MM)
    return too_deep * smooth((open_air & grown(planned, (1, 1, 0))).float(), 0.7).mul(1.5).clamp(max=1) * pair.has_ct


def _distance_mm(mask: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Distance within each slice to the nearest voxel of `mask`, found at half resolution; 100 at most."""
    coarse = mask[::2, ::2].cpu().numpy()
    slices = [
        ndimage.distance_transform_edt(~piece, 2 * grid.spacing_mm[:2]) if piece.any() else np.full(piece.shape, 100.0)
        for piece in np.moveaxis(coarse, 2, 0)
    ]
    return enlarged(torch.from_numpy(np.stack(slices, axis=2).clip(max=100)).float().to(mask.device), grid.shape)
