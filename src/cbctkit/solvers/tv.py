"""Reconstruction with total-variation regularisation."""

import math
from functools import partial

from cbctkit.geometry import Grid
from cbctkit.images import Scan, Volume
from cbctkit.solvers.primal_dual import minimize_tv
from cbctkit.solvers.setup import Setup
from cbctkit.solvers.slabs import solve


def tv(scan: Scan, grid: Grid, *, strength: float = 1.0, iterations: int | None = None) -> Volume:
    """Non-negative attenuation per mm, with noisy rays weighted down.

    `strength` scales the default weight, which follows the scan's noise. An iteration passes over all views once;
    by default scans with few views get more of them.
    """
    iterations = iterations or max(round(60 * math.sqrt(32 / max(len(scan), 32))), 12)
    solver = partial(minimize_tv, epochs=iterations, strength=strength, coarse_epochs=iterations)
    return solve(Setup.of(scan, grid), solver)
