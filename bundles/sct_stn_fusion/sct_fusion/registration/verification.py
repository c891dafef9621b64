"""Whether a registration can be trusted.

A deformation can make any two patients look roughly alike. It cannot give them the same fine detail of bone, and it
has to bend the bones to try.
"""

import torch

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.geometry import Alignment
from sct_fusion.filters import reduced
from sct_fusion.registration.level import Level, equalized, high_pass

_REFUSED_BELOW = 0.24
_DOUBTFUL_BELOW = 0.33
_SHIFT_MM = 100.0  # a shift of the bones by this much would cost the whole score
_LEAST_OVERLAP = 0.1
_LEAST_BONE_ML = 15.0


def verify(level: Level, alignment: Alignment) -> Check:
    """The check of a registration, judged at the finest `level`. One that has failed is an `InputError`."""
    score = match_score(level, alignment)
    if not score >= _REFUSED_BELOW:
        raise InputError(
            f"The planning CT does not match the CBCT: their bones score {score:.2f}, and {_REFUSED_BELOW} is needed. "
            "Check that both show the same part of the same patient, in the same orientation."
        )
    message = f"The registered images' bones match with a score of {score:.2f}."
    advice = "" if score >= _DOUBTFUL_BELOW else " That is low: inspect the overlays and confirm the patient."
    return Check("registration", not advice, message + advice, score)


def match_score(level: Level, alignment: Alignment) -> float:
    """Correlation of the finest detail in bone, less its mean strain and shift. Without bone, all tissue counts."""
    fixed, moving, importance = level.details(alignment, emphasis=1.0)
    shared = importance > 0
    tissue = level.field & (level.cbct.data > -500)
    if (shared & tissue).sum() <= _LEAST_OVERLAP * tissue.sum():
        return 0.0
    region = importance > 1.5
    if int(region.sum()) * level.grid.spacing_mm.prod() < 1000 * _LEAST_BONE_ML:
        region = shared & tissue
    finest = 3 * high_pass(high_pass(torch.stack([fixed, moving]), shared), shared)
    fixed, moving = equalized(finest)[:, region]
    score = torch.cosine_similarity(fixed, moving, dim=0)
    if alignment.displacement is not None and alignment.grid is not None:
        slopes = torch.gradient(alignment.displacement, spacing=alignment.grid.spacing_mm.tolist(), dim=(1, 2, 3))
        weight = reduced(region.float(), alignment.grid.shape)
        cost = torch.cat(slopes).square().sum(dim=0).sqrt() + alignment.displacement.norm(dim=0) / _SHIFT_MM
        score -= (cost * weight).sum() / weight.sum()
    return float(score)
