"""From a CBCT's grey values to HU."""

from dataclasses import dataclass

import numpy as np
import torch

from cbctkit.errors import InputError
from cbctkit.geometry import Grid
from cbctkit.images import AIR_HU, Volume, enlarged, reduced, smooth
from sct_fusion.filters import quantile, shrunk

_CELL_MM = 6.0
_RIM_LAYER_MM = 5.0
_RIM_TOLERANCES_HU = (300.0, 1000.0)  # with a planning CT; and without, where no later round can finish the job
_ASSUMED_TISSUE_HU = 0.0  # between fat and muscle, where no planning CT tells which
_BONE_FROM_HU = 100.0
# Width of the shading field (mm) and tolerance (HU) in each round: first broad and lenient, then narrow and strict.
_ROUNDS = ((50.0, 300.0), (25.0, 200.0), (14.0, 130.0), (9.0, 90.0))


def rough_hu(values: torch.Tensor, field: torch.Tensor) -> tuple[float, float]:
    """(scale, offset) that put the air of a CBCT at -1000 and its soft tissue at 0, judged inside the mask `field`."""
    inside = values[field]
    inside = inside[:: len(inside) // 100_000 + 1].double().sort().values
    inside = inside.clamp(inside[len(inside) // 500], inside[-1 - len(inside) // 50])
    if inside[0] == inside[-1]:
        raise InputError("The CBCT shows no patient: nearly all of its field of view has one value.")
    # Otsu's split into a dark and a bright class.
    dark_count = torch.arange(1, len(inside), device=inside.device)
    explained = (inside - inside.mean()).cumsum(0)[:-1] ** 2 / (dark_count * (len(inside) - dark_count))
    split = int(explained.argmax()) + 1
    air, tissue = float(inside[split // 4]), float(inside[(split + len(inside)) // 2])
    if explained.max() < 0.75 * inside.var():  # one class: little or no air, so trust the usual scales
        tissue = float(inside.median())
        looks_like_hu = tissue < 300 and float(inside[-1] - inside[0]) > 20 and float(inside[0]) < 0
        air = min(AIR_HU if looks_like_hu else 0.0, float(inside[0]))
    elif split < len(inside) // 10 and tissue - float(values.min()) < 2 * (tissue - air):
        air = float(values.min())  # the few dark voxels are partly tissue, and the padding is air
    scale = -AIR_HU / (tissue - air)
    return scale, -tissue * scale


@dataclass(frozen=True, eq=False)
class Correction:
    """HU = (value - `water`) · `gain`, and `bone_gain` times as steep in bone. Both fields are smooth volumes."""

    water: Volume
    gain: Volume
    bone_gain: float = 1.0

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        hu = (values - self.water.data) * self.gain.data
        return (hu + (self.bone_gain - 1) * (hu - _BONE_FROM_HU).clamp(min=0)).clamp(min=AIR_HU)


def fit_correction(cbct: Volume, field: torch.Tensor, ct: torch.Tensor, has_ct: torch.Tensor) -> Correction:
    """Match `cbct` (rough HU) inside the mask `field` to the registered `ct`, which is valid in the mask `has_ct`.

    The levels of water and of air are smooth fields, each fitted to the voxels where both images show that class, so
    anatomy that has changed does not count. Where there is no CT, soft tissue is taken to average 0 HU.
    """
    grid, values = cbct.grid, cbct.data
    expected = torch.where(has_ct, ct, _ASSUMED_TISSUE_HU)
    soft = (shrunk((expected.abs() < 200) & ((values > -750) | ~field)) & field).float()
    hollow = shrunk(field & torch.where(has_ct, ct < -650, values < -800)).float()
    expected_hollow = torch.where(has_ct, ct, AIR_HU)
    water, air = torch.zeros_like(values), torch.full_like(values, AIR_HU)
    for sigma_mm, tolerance_hu in _ROUNDS:
        slope = ((water - air) / -AIR_HU).clamp(0.45, 3)
        known = soft * torch.where(has_ct, 1.0, 0.1 * (sigma_mm > 20))  # narrow rounds would flatten unknown anatomy
        water_error, air_error = values - water - slope * expected, values - water - slope * expected_hollow
        water = water + _robust_field(water_error, known, grid, sigma_mm, tolerance_hu, 0.01)
        if sigma_mm > 10:
            air = air + _robust_field(air_error, hollow, grid, 1.5 * sigma_mm, tolerance_hu, 0.02)
        if sigma_mm == _ROUNDS[1][0]:
            error = values - water - slope * expected
            rim = _rim(error, torch.where(has_ct, known, soft), field, grid, torch.where(has_ct, *_RIM_TOLERANCES_HU))
            water, air = water + rim, air + rim.clamp(min=0)  # air that went darker has been clipped
    fields = cbct.with_data(water), cbct.with_data(1 / ((water - air) / -AIR_HU).clamp(0.45, 3))
    return Correction(*fields, _bone_gain(Correction(*fields)(values), ct, shrunk(field & has_ct, 3)))


def _robust_field(
    error: torch.Tensor,
    weight: torch.Tensor,
    grid: Grid,
    sigma_mm: float,
    tolerance: float | torch.Tensor,
    inertia: float,
) -> torch.Tensor:
    """A smooth mean of `error` that ignores outliers, and tends to 0 where the mean weight falls below `inertia`."""
    cells = grid.resized(np.ceil(grid.size_mm / np.maximum(_CELL_MM, grid.spacing_mm) - 1e-3))
    weight = weight / (1 + (error / tolerance).square()).square()
    total, count = (
        smooth(reduced(term, cells.shape), sigma_mm / cells.spacing_mm) for term in (weight * error, weight)
    )
    return enlarged(total / (count + inertia), grid.shape)


def _rim(
    error: torch.Tensor, weight: torch.Tensor, field: torch.Tensor, grid: Grid, tolerance: torch.Tensor
) -> torch.Tensor:
    """The part of `error` that changes quickly with the depth below the field's wall, but slowly along it."""
    inside = smooth(field.float(), (*(_RIM_LAYER_MM * 2 / grid.spacing_mm[:2]), 0))
    layer = 2 * torch.special.ndtri(inside.clamp(0.5, 0.999))
    rim = torch.zeros_like(error)
    for number in reversed(range(5)):  # outwards, each layer starting from the one below
        share = (1 - (layer - number).abs()).clamp(min=0)
        rim += (number + 1 - layer).clamp(0, 1) * _robust_field(
            error - rim, share * weight, grid, 16.0, tolerance, 0.004
        )
    return rim


def _bone_gain(hu: torch.Tensor, ct: torch.Tensor, shared: torch.Tensor) -> float:
    """Ratio of the contrast of bone in the two images, by quantiles near the CT's bone, so small shifts do no harm."""
    near_bone = shared & ~shrunk(ct < 300)
    if near_bone.sum() < 500:
        return 1.0
    wanted, found = (quantile(image[near_bone], 0.85) - _BONE_FROM_HU for image in (ct, hu))
    return float(np.clip(wanted / max(found, 1.0), 0.6, 1.8))
