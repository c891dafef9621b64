"""A synthetic CT from a CBCT and, where there is one, its planning CT."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from cbctkit.checks import Check
from cbctkit.errors import InputError, require_choice
from cbctkit.geometry import Alignment
from cbctkit.images import AIR_HU, Volume, resample
from cbctkit.memory import reusing_memory
from cbctkit.workflows.timing import timed
from sct_fusion.composition import MAX_VOXELS, compose, output_grid, with_new_metal
from sct_fusion.preparation import WorkingPair, occupied, working_cbct, working_pair
from sct_fusion.quality import assess
from sct_fusion.registration import register
from sct_fusion.wall import say_of_field

METHODS = ("learned", "corrected-cbct", "deformed-ct")
_CONTENT_HU = -900.0  # the result need not hold the empty air round a planning CT


@dataclass(frozen=True, eq=False)
class Synthesis:
    """`volume` is in HU on the CBCT's lattice, enlarged to hold the planning CT. `alignment` maps its points there.

    `maps` share one grid of about 2 mm round the field of view. "field_of_view" and "corrected_cbct" are always there.
    "source" is the share of each voxel that came from the CBCT. A planning CT adds "rigid_ct", "deformed_ct",
    "displacement_mm", "jacobian", "change" (HU, against the deformed CT) and "wepl_change_mm" (against the rigid CT).
    `measurements` holds tables of named numbers, and `timings` the seconds of each stage.
    """

    volume: Volume
    alignment: Alignment | None
    maps: dict[str, Volume]
    measurements: dict[str, dict[str, float]]
    checks: list[Check]
    settings: dict[str, Any]
    timings: dict[str, float]


@torch.no_grad()
@reusing_memory()
def synthesize(
    cbct: Volume,
    planning_ct: Volume | None = None,
    *,
    method: str = "learned",
    network: Any = None,
    affine: bool = False,
    stiffness: float = 1.0,
    alignment: Alignment | None = None,
) -> Synthesis:
    """Today's anatomy in HU. `cbct` may have any unit and origin; `planning_ct` is in HU and on the same device.

    `learned` needs a `network`: a `FusionNetwork`, or anything with a method `synthesize(cbct, planning_ct)`.
    With `affine` the registration may also scale and shear. A `stiffness` below 1 lets the deformation follow large
    changes of organs, and also artefacts. A planning CT that does not match is an `InputError`.
    An `alignment` from CBCT points to planning CT points, such as an earlier result's, is used as it is, unchecked.
    """
    _require_inputs(planning_ct, method, network)
    if not (isinstance(stiffness, Real) and 0.01 <= float(stiffness) <= 100):
        raise InputError(f"The stiffness must be between 0.01 and 100, but is {stiffness!r}. The default is 1.")
    timings: dict[str, float] = {}
    checks: list[Check] = []
    with timed(timings, "field of view"):
        working = working_cbct(cbct)
    settings = {
        "method": method,
        "affine": affine,
        "stiffness": float(stiffness),
        "working_voxel_mm": working.grid.spacing_mm.round(3).tolist(),
    }
    if method == "learned" and hasattr(network, "synthesize"):
        with timed(timings, "network"):
            volume = network.synthesize(cbct, planning_ct)
        maps = {"field_of_view": working.field_volume, "corrected_cbct": working.image}
        return Synthesis(volume, None, maps, {}, checks, settings, timings)
    if planning_ct is not None and alignment is None:
        with timed(timings, "registration"):
            alignment, match = register(
                working.image, working.field_volume, planning_ct, affine=affine, stiffness=stiffness
            )
            checks.append(match)
    with timed(timings, "correction"):
        pair = working_pair(working, planning_ct, alignment)
    with timed(timings, "fusion"):
        hu, share = fuse(pair, method, network)
    with timed(timings, "resampling"):
        volume = _background(cbct, planning_ct, alignment, checks)
        if method != "deformed-ct":
            volume = compose(volume, cbct, pair, hu, share)
    with timed(timings, "checks"):
        found = assess(pair, hu, share, planning_ct, alignment)
    return Synthesis(volume, alignment, found.maps, found.measurements, checks + found.checks, settings, timings)


def fuse(pair: WorkingPair, method: str, network: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
    """HU on the working grid, and the share of each voxel that came from the CBCT."""
    if method == "deformed-ct":
        return pair.ct, torch.zeros_like(pair.ct)
    hu, share = with_new_metal(pair, *network.predict(pair.channels)) if method == "learned" else (pair.corrected, 1.0)
    say = say_of_field(pair, hu)
    return torch.lerp(pair.ct, hu, say), say * torch.where(pair.has_ct, share, 1.0)


def _require_inputs(planning_ct: Volume | None, method: str, network: Any) -> None:
    require_choice("method", method, METHODS)
    if method == "learned" and network is None:
        raise InputError("The method 'learned' needs a network with its weights. Pass one, or use 'corrected-cbct'.")
    if planning_ct is None:
        if method == "deformed-ct":
            raise InputError("The method 'deformed-ct' needs a planning CT. Give one, or choose another method.")
    elif planning_ct.unit != "HU" or planning_ct.data.min() > -700 or planning_ct.data.max() < -200:
        raise InputError("The planning CT must be in HU, with air near -1000 and a patient in it. Check its scaling.")
    elif min(planning_ct.grid.shape) < 4:
        raise InputError(f"The planning CT has shape {planning_ct.grid.shape}. It must be at least 4 voxels thick.")


def _background(cbct: Volume, planning_ct: Volume | None, alignment: Alignment | None, checks: list[Check]) -> Volume:
    """The registered planning CT on the output grid, or air on the CBCT's."""
    if planning_ct is None or alignment is None:
        return Volume(torch.full_like(cbct.data, AIR_HU), cbct.grid, "HU")
    grid, whole = output_grid(
        cbct.grid, occupied(planning_ct.grid, planning_ct.data > _CONTENT_HU).padded(2, 2), alignment
    )
    if not whole:
        message = f"The planning CT is cut off, to keep the result under {MAX_VOXELS:,} of the CBCT's voxels."
        checks.append(Check("extent", False, message))
    volume = resample(planning_ct, grid, alignment)
    volume.data.clamp_(min=AIR_HU)
    return volume
