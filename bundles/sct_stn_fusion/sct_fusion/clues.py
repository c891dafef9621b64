"""Filtered images that the network sees, and may add to its two sources."""

from dataclasses import dataclass

import torch

from cbctkit.images import second_difference, smooth

FEATURES = 20
CT_STEPS, CBCT_STEPS = 7, 6


@dataclass(frozen=True, eq=False)
class Clues:
    """`features` (batch, 20, i, j, k) are of about unit size. The rest are in HU, and (batch, i, j, k) each.

    Each source comes with steps: changes that would sharpen it, shift it or alter its contrast.
    """

    features: torch.Tensor
    ct: torch.Tensor
    ct_steps: list[torch.Tensor]
    cbct: torch.Tensor
    cbct_steps: list[torch.Tensor]

    @classmethod
    def of(cls, images: torch.Tensor) -> "Clues":
        """From `WorkingPair.channels` (batch, 5, i, j, k). Where there is no planning CT, the CBCT stands in."""
        rough, corrected, ct, field, has_ct = images.unbind(dim=1)
        cbct, ct = torch.lerp(ct, corrected, field), torch.lerp(corrected, ct, has_ct)
        ct = torch.lerp(smooth(ct, 1.2), ct, has_ct)
        difference = (cbct - ct).clamp(-300, 300)
        near, wide = smooth(difference, 1.0), smooth(difference, 2.5)
        shading = (rough - corrected).clamp(-1000, 1000)
        absorbed = (shading - smooth(shading, 4.0)).clamp(-100, 100)  # the correction takes contrast agent for shading
        noise = smooth((difference - near).abs(), 2.5)
        ct_details, cbct_details, shifted = _details(ct), _details(cbct), _shifted(ct, difference - wide)
        features = [
            *(level for image in (cbct, ct) for level in _levels(image)),
            2 * torch.tanh((cbct - ct) / 400),
            2 * torch.tanh(near / 100),
            2 * torch.tanh(wide / 60),
            *(2 * torch.tanh(step / 100) for step in (cbct_details[0], cbct_details[1], ct_details[0] + ct_details[1])),
            2 * torch.tanh(shifted / 100),
            shading / 400,
            absorbed / 50,
            (noise + 2).log() - 2.7,
            smooth(cbct_details[0].abs(), 2.5).log1p() - 2.3,
            1 - field,
            3 * (1 - smooth(field, 2.5)),
            1 - has_ct,
        ]
        ct_steps = [*ct_details, shifted, near, wide, absorbed]
        return cls(torch.stack(features, dim=1), ct, ct_steps, cbct, [*cbct_details, 0.3 * cbct, wide, absorbed])


def _levels(hu: torch.Tensor) -> list[torch.Tensor]:
    """An image in three windows: whole, soft tissue and air."""
    return [2 * torch.tanh(hu / 1400), torch.tanh(hu / 150), torch.sigmoid((hu + 750) / -80)]


def _details(image: torch.Tensor) -> list[torch.Tensor]:
    """The finest detail in and across the slice, and the next coarser."""
    in_slice, across = second_difference(image, (-0.25, -0.25, 0)), second_difference(image, (0, 0, -0.4))
    return [in_slice, across, smooth(image, 0.8) - smooth(image, 1.6)]


def _shifted(image: torch.Tensor, difference: torch.Tensor) -> torch.Tensor:
    """The part of `difference` that small, local shifts of `image` explain."""
    slopes = torch.stack(torch.gradient(image, dim=(1, 2, 3)))
    shifts = smooth(slopes * difference, 1.5) / (smooth(slopes.square().sum(dim=0), 1.5) + 20.0**2)
    return (shifts * slopes).sum(dim=0)
