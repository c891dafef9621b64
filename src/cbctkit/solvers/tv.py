"""Reconstruction with total-variation regularisation."""

import math

from cbctkit.geometry import Grid
from cbctkit.images import Scan, Volume
from cbctkit.solvers.primal_dual import minimize_tv
from cbctkit.solvers.setup import Setup


def tv(scan: Scan, grid: Grid, *, strength: float = 1.0, iterations: int | None = None) -> Volume:
    """Non-negative attenuation per mm, with noisy rays weighted down.

    `strength` scales the default weight, which follows the scan's noise. An iteration passes over all views once;
    by default scans with few views get more of them.
    """
    setup = Setup.of(scan, grid)
    iterations = iterations or max(round(60 * math.sqrt(32 / max(len(scan), 32))), 12)
    return setup.volume(minimize_tv(setup.problem, iterations, strength=strength, coarse_epochs=iterations))
