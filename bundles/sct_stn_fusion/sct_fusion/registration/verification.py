"""Whether a registration can be trusted."""

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.geometry import Alignment
from sct_fusion.registration.level import Level


def verify(levels: list[Level], alignment: Alignment) -> Check:
    level = levels[2]
    score = level.similarity(alignment(level.grid.points(level.field.device)))
    if score < 0.2:
        raise InputError("The planning CT does not match the CBCT. Check that both show the same part of one patient.")
    return Check("registration", True, f"The registered images correlate by {score:.2f}.", score)
