"""Classical reconstruction. Every solver returns attenuation per mm."""

from cbctkit.solvers.agreement import agreement_check, view_residuals
from cbctkit.solvers.calibration import Calibration, calibrate, without_translation
from cbctkit.solvers.cgls import cgls
from cbctkit.solvers.fdk import fdk, fdk_check
from cbctkit.solvers.field import coverage, default_grid, within_field
from cbctkit.solvers.tv import tv

__all__ = [
    "Calibration",
    "agreement_check",
    "calibrate",
    "cgls",
    "coverage",
    "default_grid",
    "fdk",
    "fdk_check",
    "tv",
    "view_residuals",
    "within_field",
    "without_translation",
]
