"""From a scan to a checked volume, by any of the bundle's methods."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from cbctkit import solvers
from cbctkit.checks import Check
from cbctkit.errors import InputError, require_choice
from cbctkit.geometry import Grid, Trajectory
from cbctkit.images import Scan, Volume

METHODS = ("learned", "fdk", "cgls", "tv")
MOST_VOXELS = 2**32
_CLASSICAL: dict[str, Any] = {"fdk": solvers.fdk, "cgls": solvers.cgls, "tv": solvers.tv}


class Reconstructor(Protocol):
    def reconstruct(self, scan: Scan, grid: Grid) -> Volume: ...


@dataclass(frozen=True, eq=False)
class Reconstruction:
    volume: Volume  # 1/mm
    trajectory: Trajectory  # as used, so calibrated if that was asked for
    coverage: Volume  # the share of the views that see each place, on a coarser grid
    view_residuals: dict[int, float]
    checks: list[Check]
    settings: dict[str, Any]


@torch.no_grad()
def reconstruct(
    scan: Scan,
    grid: Grid | None = None,
    *,
    method: str = "learned",
    network: Reconstructor | None = None,
    voxel_mm: float | None = None,
    calibrate: bool = False,
) -> Reconstruction:
    """Reconstructs on the scan's device. Without `grid`, the grid is the field of view; `voxel_mm` recuts either."""
    require_choice("method", method, METHODS)
    if method == "learned" and network is None:
        raise InputError("The method 'learned' needs a network with its weights.")
    if len(scan) < 2:
        raise InputError("A reconstruction needs at least 2 views, but the scan has 1.")
    if not scan.data.max() > 0:
        raise InputError("The projections hold no positive line integral. They must be -log(counts / air counts).")
    grid = _chosen_grid(scan.trajectory, grid, voxel_mm)
    coverage = solvers.coverage(scan.trajectory, grid)
    if not coverage.data.any():
        raise InputError("No ray crosses the grid. Check that the --like volume is in the frame of the geometry.")
    settings: dict[str, Any] = {"shape": list(grid.shape), "voxel_mm": grid.spacing_mm.tolist(), "views": len(scan)}
    checks = []
    if calibrate:
        calibration = solvers.calibrate(scan)
        scan = Scan(scan.data, calibration.trajectory)
        settings["calibration"], check = _described(calibration)
        checks.append(check)
    volume = network.reconstruct(scan, grid) if network and method == "learned" else _CLASSICAL[method](scan, grid)
    checks.append(solvers.agreement_check(scan))
    if method == "fdk":
        checks.append(solvers.fdk_check(scan.trajectory))
    residuals = solvers.view_residuals(scan, volume)
    return Reconstruction(solvers.within_field(volume, scan), scan.trajectory, coverage, residuals, checks, settings)


def _chosen_grid(trajectory: Trajectory, grid: Grid | None, voxel_mm: float | None) -> Grid:
    if grid is None:
        grid = solvers.default_grid(trajectory, voxel_mm)
    elif voxel_mm is not None:
        grid = grid.with_spacing(voxel_mm)
    if math.prod(grid.shape) > MOST_VOXELS:
        shape = " × ".join(map(str, grid.shape))
        raise InputError(f"A grid of {shape} voxels is past the limit of {MOST_VOXELS:,}. Choose a larger --voxel-mm.")
    return grid


def _described(calibration: solvers.Calibration) -> tuple[dict[str, float], Check]:
    columns, rows = calibration.offset_px.tolist()
    tilt, jitter = calibration.tilt_deg, calibration.jitter_px
    message = (
        f"Offset {columns:.2f} columns and {rows:.2f} rows, tilt {tilt:.2f}°, per-view shifts {jitter:.2f} px RMS."
    )
    is_plausible = jitter < 0.05 * max(calibration.trajectory.detector_shape)
    found = {"offset_columns": columns, "offset_rows": rows, "tilt_deg": tilt, "jitter_px": jitter}
    return found, Check("Calibration", is_plausible, message, jitter)
