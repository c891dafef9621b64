"""Whether a registration can be trusted.

A deformation can make any two patients look roughly alike. It cannot give them the same fine detail of bone, and it
has to bend the bones to try, and much tissue still differs. Noise and a change of posture lower the match too, but then
the rigid pose alone already explains most of it.
"""

import torch

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.geometry import Alignment
from cbctkit.images import reduced
from sct_fusion.registration.level import Level, equalized, finest

_GOOD_SCORE = 0.33
_FAIR_SCORE = 0.24
_LEAST_RIGID_CORRELATION = 0.12
_LEAST_RIGID_SHARE = 0.45  # of the correlation after deformation
_MOST_BONE_SHIFT_MM = 15.0
_SCORE_PER_MM = 0.01
_USUAL_AGREEMENT, _LEAST_AGREEMENT = 0.78, 0.7
_LEAST_OVERLAP = 0.1
_LEAST_BONE_ML = 15.0


def verify(levels: list[Level], alignment: Alignment) -> Check:
    """The check of a registration. One that has failed is an `InputError`."""
    level, agreement = levels[-1], _agreement(levels[1], alignment)
    correlation, bone = _bone_correlation(level, alignment)
    strain, shift_mm = _bending(alignment, bone)
    score = correlation - strain - _SCORE_PER_MM * shift_mm - 2 * max(_USUAL_AGREEMENT - agreement, 0)
    if not score >= _FAIR_SCORE:
        rigid = _bone_correlation(level, Alignment(alignment.matrix))[0]
        needed = max(_LEAST_RIGID_CORRELATION, _LEAST_RIGID_SHARE * correlation)
        if not (rigid >= needed and shift_mm <= _MOST_BONE_SHIFT_MM and agreement >= _LEAST_AGREEMENT):
            raise InputError(
                f"The planning CT does not match the CBCT: no pose fits their bones (score {score:.2f}). "
                "Check that both show the same part of the same patient, in the same orientation."
            )
    message = f"The registered images' bones match with a score of {score:.2f}."
    advice = "" if score >= _GOOD_SCORE else " That is low: inspect the overlays and confirm the patient."
    return Check("registration", not advice, message + advice, score)


def _agreement(level: Level, alignment: Alignment) -> float:
    """The share of either image's tissue that is alike in the other, on a `level` too coarse to show streaks."""
    (ct,), shared = level.warped(level.ct.data[None], alignment)
    tissue = shared & (torch.maximum(ct, level.cbct.data) > -500)
    return float((level.unchanged(ct) * tissue).sum() / tissue.sum().clamp(min=1))


def _bone_correlation(level: Level, alignment: Alignment) -> tuple[float, torch.Tensor]:
    """Correlation of the finest detail in bone, and the mask of that bone. Without bone, all tissue counts."""
    fixed, moving, importance = level.details(alignment, emphasis=1.0)
    shared, tissue = importance > 0, level.field & (level.cbct.data > -500)
    if (shared & tissue).sum() <= _LEAST_OVERLAP * tissue.sum():
        return 0.0, tissue
    region = importance > 1.5
    if int(region.sum()) * level.grid.spacing_mm.prod() < 1000 * _LEAST_BONE_ML:
        region = shared & tissue
    fixed, moving = equalized(1.5 * finest(torch.stack([fixed, moving]), shared))[:, region]
    return float(torch.cosine_similarity(fixed, moving, dim=0)), region


def _bending(alignment: Alignment, region: torch.Tensor) -> tuple[float, float]:
    """The deformation's mean strain and mean length (mm) in the mask `region`."""
    if alignment.displacement is None or alignment.grid is None:
        return 0.0, 0.0
    slopes = torch.gradient(alignment.displacement, spacing=alignment.grid.spacing_mm.tolist(), dim=(1, 2, 3))
    weight = reduced(region.float(), alignment.grid.shape)
    strain, shift_mm = (field.square().sum(dim=0).sqrt() for field in (torch.cat(slopes), alignment.displacement))
    return float((strain * weight).sum() / weight.sum()), float((shift_mm * weight).sum() / weight.sum())
