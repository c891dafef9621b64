"""The pictures in a reconstruction's report."""

from cbctkit.images import Volume
from cbctkit.reports import Figure, Planes, curve_figure, orbit_figure
from trajectory_recon.methods import Reconstruction

_RESIDUALS = "Each view's relative distance from the volume's projection. A spike suggests motion or a wrong pose."
_COVERAGE = "The share of the views that see each voxel, from none (black) to all (white)."


def figures(volume: Volume, result: Reconstruction) -> list[Figure]:
    planes = Planes(volume.grid)
    low, high = planes.window(volume)
    return [
        planes.figure("Volume", f"From {low:.3g} to {high:.3g} ({volume.unit}).", volume, (low, high)),
        orbit_figure(result.trajectory, volume.grid),
        curve_figure("Reprojection residual", _RESIDUALS, result.view_residuals, "view"),
        planes.figure("Coverage", _COVERAGE, result.coverage, (0, 1), "heat"),
    ]
