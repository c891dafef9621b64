"""The pictures in a synthetic CT's report."""

import torch

from cbctkit.geometry import transform_points
from cbctkit.images import Volume
from cbctkit.reports import Figure, Planes
from sct_fusion.methods import Synthesis

_TISSUE_HU, _WIDE_HU = (-300.0, 300.0), (-1000.0, 1000.0)
_OVERLAY = "The corrected CBCT is green and the planning CT magenta; they are gray where they agree."
_MAPS = {  # title, caption, window, colours, value outside the map
    "displacement_mm": ("Deformation", "Its length, from 0 (black) to 20 mm (white).", (0, 20), "heat", 0),
    "jacobian": (
        "Jacobian",
        "Change of volume, from 0 (blue) through 1 (black) to 2 (orange).",
        (0, 2),
        "diverging",
        1,
    ),
    "source": ("Where each voxel came from", "From the CBCT (white) or the planning CT (black).", (0, 1), "heat", 0),
    "change": (
        "Changed anatomy",
        "Synthetic minus deformed planning CT, from -500 (blue) to 500 HU (orange).",
        (-500, 500),
        "diverging",
        0,
    ),
    "wepl_change_mm": (
        "Change in water-equivalent path length",
        "Along a beam from the front, against the rigid planning CT, from -20 (blue) to 20 mm (orange).",
        (-20, 20),
        "diverging",
        0,
    ),
}


def figures(cbct: Volume, result: Synthesis) -> list[Figure]:
    """All cross at the middle of the CBCT's field of view."""
    field = result.maps["field_of_view"]
    middle = transform_points(field.grid.voxel_to_world, torch.nonzero(field.data > 0.5).double().mean(dim=0))
    grids = result.volume.grid, field.grid.with_spacing(cbct.grid.spacing_mm.min())
    whole, near = (Planes(grid, middle.cpu().numpy()) for grid in grids)
    low, high = window = _WIDE_HU if cbct.unit == "HU" else near.window(cbct)
    drawn = [
        whole.figure("Synthetic CT", "All of it, from -1000 to 1000 HU.", result.volume, _WIDE_HU),
        near.figure("CBCT", f"As given, from {low:.4g} to {high:.4g}.", cbct, window),
        near.figure("Synthetic CT in the field of view", "From -300 to 300 HU.", result.volume, _TISSUE_HU),
    ]
    for name, title in (("rigid_ct", "After rigid registration"), ("deformed_ct", "After deformation")):
        if name in result.maps:
            drawn.append(near.overlay(title, _OVERLAY, result.maps["corrected_cbct"], result.maps[name], (-600, 600)))
    for name, (title, caption, window, colors, fill) in _MAPS.items():
        if name in result.maps:
            drawn.append(near.figure(title, caption, result.maps[name], window, colors, fill))
    return drawn
