"""Registration of a planning CT to a CBCT: a spatial transformer whose parameters are optimised for the case."""

from cbctkit.checks import Check
from cbctkit.geometry import Alignment
from cbctkit.images import Volume
from sct_fusion.registration.deformable import deform, jacobian
from sct_fusion.registration.level import Level, pyramid
from sct_fusion.registration.linear import align, refine
from sct_fusion.registration.verification import verify

__all__ = ["Level", "align", "deform", "jacobian", "pyramid", "refine", "register"]


def register(
    cbct: Volume, field: Volume, planning_ct: Volume, *, affine: bool = False, stiffness: float = 1.0
) -> tuple[Alignment, Check]:
    """The map from points of `cbct` (rough HU, measured where `field` is 1) to points of `planning_ct` (HU).

    With it comes the check of the match. Images that do not match are an `InputError`.
    """
    levels = pyramid(cbct, field, planning_ct)
    alignment = deform(levels, align(levels, affine=affine), stiffness)
    return alignment, verify(levels, alignment)
