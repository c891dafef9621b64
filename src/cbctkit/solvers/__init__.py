"""Classical reconstruction. Every solver returns attenuation per mm."""

from cbctkit.solvers.cgls import cgls
from cbctkit.solvers.fdk import fdk, fdk_check
from cbctkit.solvers.field import coverage, default_grid
from cbctkit.solvers.tv import tv

__all__ = ["cgls", "coverage", "default_grid", "fdk", "fdk_check", "tv"]
