"""The image scores of the SynthRAD2023 challenge (Huijben et al.)."""

import torch

from cbctkit.metrics.intensity import mae, psnr, ssim

_LOWEST_HU, _HIGHEST_HU = -1024.0, 3000.0


def synthrad_scores(image: torch.Tensor, reference: torch.Tensor, mask: torch.Tensor) -> dict[str, float]:
    """`mae` (HU, unclipped), `psnr` (dB) and `ssim` of two volumes in HU, within `mask`.

    For PSNR and SSIM both are clipped to [-1024, 3000] and shifted to start at 0, which also fills the mask's outside.
    """
    scores = {"mae": mae(image, reference, mask)}
    image, reference = ((hu.clamp(_LOWEST_HU, _HIGHEST_HU) - _LOWEST_HU) * (mask > 0) for hu in (image, reference))
    for score in (psnr, ssim):
        scores[score.__name__] = score(image, reference, mask, data_range=_HIGHEST_HU - _LOWEST_HU)
    return scores
