"""Where things are. The world frame is RAS, in mm; a *shape* counts and a *size* measures."""

from cbctkit.geometry.alignment import Alignment
from cbctkit.geometry.gantry import Gantry
from cbctkit.geometry.grid import LPS_TO_RAS, Grid, transform_points
from cbctkit.geometry.orbits import ORBITS, Scanner, make_orbit
from cbctkit.geometry.trajectory import Trajectory

__all__ = [
    "LPS_TO_RAS",
    "ORBITS",
    "Alignment",
    "Gantry",
    "Grid",
    "Scanner",
    "Trajectory",
    "make_orbit",
    "transform_points",
]
