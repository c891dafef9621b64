"""Whether projections, geometry and volume tell the same story."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from cbctkit.checks import Check
from cbctkit.geometry import Gantry, Grid, Trajectory
from cbctkit.images import Scan, Volume, resample
from cbctkit.projection import Projector
from cbctkit.solvers.field import default_grid, upright, within_field
from cbctkit.solvers.survey import binned_to, survey

_NAME = "Geometry agrees with the data"
_MOST_RESIDUAL = 0.15
_CLEARLY_BETTER = 0.85
_VIEWS = 32


def view_residuals(scan: Scan, volume: Volume) -> dict[int, float]:
    """For each view, the RMS difference from the volume's reprojection, over the RMS of the scan.

    It is computed at reduced resolution. A coarse fit stands in for what lies outside the volume or the field.
    """
    scan = upright(scan)
    rough = survey(scan, default_grid(scan.trajectory))
    grid = rough.grid.resized(np.multiply(rough.grid.shape, 2))
    bins = np.clip(grid.spacing_mm.min() // volume.grid.spacing_mm, 1, volume.grid.shape).astype(int)
    pooled = F.avg_pool3d(volume.data[None], bins.tolist())[0]
    reduced = Volume(pooled, volume.grid.padded(0, -np.mod(volume.grid.shape, bins)).resized(pooled.shape))
    known = within_field(resample(reduced.with_data(torch.ones_like(pooled)), grid, antialias=False), scan)
    whole = torch.lerp(resample(rough, grid).data, resample(reduced, grid).data, known.data)
    return dict(enumerate(_residuals(scan, Volume(whole, grid)).tolist()))


def agreement_check(scan: Scan) -> Check:
    """Fits a coarse volume to the scan as given, and to its likeliest misreadings, and compares the residuals."""
    scan = upright(scan)[:: max(len(scan) // _VIEWS, 1)]
    field = default_grid(scan.trajectory)
    scan = binned_to(scan, field.with_spacing(field.size_mm.max() / 64))
    residual = _best_fit(scan, field)
    misreadings = {"the direction of rotation reversed (angles negated)": Scan(scan.data, _mirrored(scan.trajectory))}
    if abs(Gantry(scan.trajectory).fan_edges_rad.sum()) > 0.02 * np.ptp(Gantry(scan.trajectory).fan_edges_rad):
        misreadings["the detector's columns in reverse order"] = scan.with_data(scan.data.flip(2))
    rival, cause = min((_best_fit(misread, field), cause) for cause, misread in misreadings.items())
    if rival < _CLEARLY_BETTER * residual:
        message = f"The data fit better with {cause}: {rival:.1%} against {residual:.1%}. The volume may be mirrored."
        return Check(_NAME, False, message, residual)
    if residual > _MOST_RESIDUAL:
        message = f"No volume explains the data: {residual:.0%} is left. Check angles, offsets and the air level."
        return Check(_NAME, False, message, residual)
    return Check(_NAME, True, f"A coarse volume explains all but {residual:.1%} of the data.", residual)


def _best_fit(scan: Scan, field: Grid) -> float:
    return math.sqrt(_residuals(scan, survey(scan, field)).square().mean())


def _residuals(scan: Scan, volume: Volume) -> torch.Tensor:
    scan = binned_to(scan, volume.grid)
    errors = Projector(volume.grid, scan.trajectory)(volume.data).sub_(scan.data).square_().mean(dim=(1, 2))
    return (errors / scan.data.square().mean().clamp(min=1e-30)).sqrt()


def _mirrored(trajectory: Trajectory) -> Trajectory:
    """Each panel mirrored across the plane of its source and the axis: up to a mirror, the orbit run backwards."""
    gantry = Gantry(trajectory)
    mirrors = np.tile(np.eye(4), (len(trajectory), 1, 1))
    mirrors[:, :3, :3] -= 2 * gantry.sideways[:, :, None] * gantry.sideways[:, None]
    mirrors[:, :3, 3] = gantry.isocenter_mm - mirrors[:, :3, :3] @ gantry.isocenter_mm
    return trajectory.moved(mirrors)
