"""From the working grid back to the CBCT's own lattice."""

import math

import numpy as np
import torch
from scipy import ndimage

from cbctkit.geometry import Alignment, Grid
from cbctkit.images import AIR_HU, Volume, enlarged, resample, smooth
from sct_fusion.filters import grown, local_mean, shrunk
from sct_fusion.intensity import Correction
from sct_fusion.preparation import WorkingPair, binning, box_round
from sct_fusion.tissues import body_mask

MAX_VOXELS = 400_000_000  # 1.6 GB
_BRIGHT_RIM_MM, _DARK_RIM_MM = 10.0, 22.0
_TAPER = 0.6  # mm of lost tissue for each mm further from the cut
_BODY_WALL_MM = 30.0
_METAL_EXCESS_HU = (400.0, 700.0)  # from possibly to surely metal


def feather(pair: WorkingPair) -> torch.Tensor:
    """The say (0 to 1) of the CBCT's field against the planning CT round it.

    It rises within a voxel or two of the field's edge, but across the rim where the wall cuts through the patient:
    truncation spoils the CBCT there, and a sudden change of source would show as a seam.
    """
    field, spacing_mm = pair.cbct.field.float(), pair.cbct.grid.spacing_mm
    edge = (2.1 * smooth(field, (*(1.5 / spacing_mm[:2]), 0.8)) - 1).clamp(0, 1)
    in_plane = (*(0.7 * _BRIGHT_RIM_MM / spacing_mm[:2]), 0)
    wall = ((smooth(field, in_plane) - 0.6) / 0.35).clamp(0, 1) ** 2
    cut = (3 * local_mean((pair.ct > -500).float(), 1 - field, in_plane)).clamp(max=1)
    return field * torch.where(pair.has_ct, edge * (1 - cut * (1 - wall)), 1.0)


def with_new_metal(pair: WorkingPair, hu: torch.Tensor, share: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`hu` and the CBCT's `share`, with no loss where the CBCT is far denser than the plan and than what is near.

    A network may take the thin wires of a stent for streaks. At the field's wall, such a line is truncation's rim.
    """
    surroundings = local_mean(pair.corrected, pair.cbct.field.float(), 3.0)
    excess = pair.corrected - torch.maximum(pair.ct, surroundings).clamp(min=0)
    kept = ((excess - _METAL_EXCESS_HU[0]) / np.ptp(_METAL_EXCESS_HU)).clamp(0, 1) * (hu < pair.corrected)
    kept *= shrunk(pair.cbct.field, (*np.ceil(_BRIGHT_RIM_MM / pair.cbct.grid.spacing_mm[:2]), 0))
    return torch.lerp(hu, pair.corrected, kept), torch.maximum(share, kept)


def undercut(pair: WorkingPair, hu: torch.Tensor) -> torch.Tensor:
    """Where (0 to 1) `hu` lacks the planning CT's outer tissue so near a cut wall that the outline could not rejoin it.

    A dark rim looks like lost weight. Either would leave a notch beside the CT that fills in outside the field,
    so the loss may only deepen gradually with the distance from there.
    """
    grid, field = pair.cbct.grid, pair.cbct.field
    planned = body_mask(Volume(pair.ct, grid, "HU"))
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


def output_grid(cbct: Grid, planning_ct: Grid, alignment: Alignment) -> tuple[Grid, bool]:
    """The CBCT's lattice, enlarged to hold the registered planning CT, and whether all of it fits in `MAX_VOXELS`."""
    outline = planning_ct.resized(np.minimum(planning_ct.shape, 9)).points().flatten(0, 2).double()
    center = torch.from_numpy(planning_ct.center_mm)
    stretch = np.linalg.norm(np.ptp(planning_ct.corners_mm, axis=0)) / float((outline.amax(0) - outline.amin(0)).norm())
    reached = alignment.inverse_points(center + stretch * (outline - center)).numpy()
    for share in np.linspace(1, 0, 21):
        grid = box_round(cbct, np.concatenate([cbct.corners_mm, cbct.center_mm + share * (reached - cbct.center_mm)]))
        if math.prod(grid.shape) <= MAX_VOXELS:
            break
    return grid, bool(share == 1)


def compose(background: Volume, cbct: Volume, pair: WorkingPair, hu: torch.Tensor, share: torch.Tensor) -> Volume:
    """Write `hu`, from the working grid, into `background`: the registered planning CT on the CBCT's lattice.

    Detail finer than the working grid comes from each image in proportion to its `share`.
    """
    working = pair.cbct.grid
    factors = binning(working, cbct.grid)
    window = box_round(cbct.grid, working.resized(np.multiply(working.shape, 4 * factors.max())).corners_mm)
    coarse = window.resized(window.shape // factors)

    def fine(data: torch.Tensor) -> torch.Tensor:
        return enlarged(resample(Volume(data, working), coarse, antialias=False).data, window.shape)

    result = fine(hu)
    if factors.max() > 1:
        water, gain = (Volume(fine(field.data), window) for field in (pair.correction.water, pair.correction.gain))
        rough = _part(cbct, window) * pair.cbct.scale + pair.cbct.offset
        detail = Correction(water, gain, pair.correction.bone_gain)(rough).sub_(fine(pair.corrected))
        result.addcmul_(detail, fine(share * shrunk(pair.cbct.field, 2)))  # an image's own end is not detail
        result.addcmul_(_part(background, window).sub_(fine(pair.ct)), fine((1 - share) * shrunk(pair.has_ct, 2)))
    target, source = _overlap(background.grid, window)
    measured = fine(pair.cbct.field.float())[source] > 1e-3
    background.data[target] = torch.where(measured, result[source].clamp_(min=AIR_HU), background.data[target])
    return background


def _part(volume: Volume, window: Grid) -> torch.Tensor:
    """A copy of `volume` in another box of its lattice, with its least value beyond its own."""
    part = volume.data.new_full(window.shape, float(volume.data.min()))
    source, target = _overlap(volume.grid, window)
    part[target] = volume.data[source]
    return part


def _overlap(first: Grid, second: Grid) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The voxels that two boxes of one lattice share, as slices of each."""
    shift = np.round((first.world_to_voxel @ second.voxel_to_world)[:3, 3]).astype(int)
    start, end = np.maximum(shift, 0), np.minimum(shift + second.shape, first.shape)
    return tuple(map(slice, start, end)), tuple(map(slice, start - shift, end - shift))
