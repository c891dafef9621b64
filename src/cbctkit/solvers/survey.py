"""A quick, coarse look at everything that a scan's rays cross."""

import math

import numpy as np
import torch.nn.functional as F

from cbctkit.geometry import Gantry, Grid
from cbctkit.images import Scan, Volume
from cbctkit.progress import shown_by
from cbctkit.solvers.field import edge_levels
from cbctkit.solvers.hull import visual_hull
from cbctkit.solvers.primal_dual import minimize_tv
from cbctkit.solvers.problem import Problem

_SURVEY_VOXELS = 36**3
_SURVEY_VIEWS = 24
_SURVEY_VIEW_PASSES = 400
_AIR_LEVEL = 0.03  # of the largest line integral


def binned_to(scan: Scan, grid: Grid) -> Scan:
    """An upright scan with pixels binned to at most the size of the voxels, whose last axis is the rotation's."""
    voxel_mm = np.array([grid.spacing_mm[2], grid.spacing_mm[:2].min()])
    bins = np.clip(np.floor(voxel_mm / Gantry(scan.trajectory).pixel_mm + 0.05), 1, scan.trajectory.detector_shape)
    return scan.binned(*bins.astype(int).tolist())


def survey(scan: Scan, like: Grid) -> Volume:
    """A coarse reconstruction of all that an upright scan's rays may cross, on a grid with the axes of `like`."""
    scan = scan[:: max(len(scan) // _SURVEY_VIEWS, 1)]
    gantry, peak = Gantry(scan.trajectory), max(float(scan.data.max()), 1e-12)
    reach_mm = min(gantry.field_radius_mm * (1.1 + 1.5 * edge_levels(scan)[0]), 0.7 * gantry.depths_mm.min())
    corners = np.stack([gantry.corner_points(-reach_mm), gantry.corner_points(reach_mm)])
    box = like.padded(*like.padding_to_hold(corners))
    voxel_mm = max((math.prod(box.size_mm) / _SURVEY_VOXELS) ** (1 / 3), gantry.pixel_mm.max())
    grid, guess = box.with_spacing(voxel_mm), peak / (2 * reach_mm)
    scan = binned_to(scan, grid)
    epochs = max(round(_SURVEY_VIEW_PASSES / len(scan)), 10)
    hull = visual_hull(F.max_pool2d(scan.data, 3, 1, 1) < _AIR_LEVEL * scan.data.max(), scan.trajectory, grid)
    with shown_by(None):
        x = minimize_tv(Problem.of(scan, grid, guess), min(epochs, 40), strength=1.5, support=hull)
    return Volume(x * guess, grid, "1/mm")
