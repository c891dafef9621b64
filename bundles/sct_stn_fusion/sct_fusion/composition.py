"""From the working grid back to the CBCT's own lattice."""

import math

import numpy as np
import torch

from cbctkit.geometry import Alignment, Grid
from cbctkit.images import AIR_HU, Volume, enlarged, resample
from sct_fusion.filters import local_mean, shrunk
from sct_fusion.intensity import Correction
from sct_fusion.preparation import WorkingPair, binning, box_round
from sct_fusion.wall import BRIGHT_RIM_MM

MAX_VOXELS = 400_000_000  # 1.6 GB
_METAL_EXCESS_HU = (400.0, 700.0)  # from possibly to surely metal


def with_new_metal(pair: WorkingPair, hu: torch.Tensor, share: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`hu` and the CBCT's `share`, with no loss where the CBCT is far denser than the plan and than what is near.

    A network may take the thin wires of a stent for streaks. At the field's wall, such a line is truncation's rim.
    """
    surroundings = local_mean(pair.corrected, pair.cbct.field.float(), 3.0)
    excess = pair.corrected - torch.maximum(pair.ct, surroundings).clamp(min=0)
    kept = ((excess - _METAL_EXCESS_HU[0]) / np.ptp(_METAL_EXCESS_HU)).clamp(0, 1) * (hu < pair.corrected)
    kept *= shrunk(pair.cbct.field, (*np.ceil(BRIGHT_RIM_MM / pair.cbct.grid.spacing_mm[:2]), 0))
    return torch.lerp(hu, pair.corrected, kept), torch.maximum(share, kept)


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
