"""How noisy each ray is, judged from the projections alone."""

import numpy as np
import torch
import torch.nn.functional as F

_LEVELS = 8
_SAMPLE_PIXELS = 2**19
_FLOOR = 1e-3  # of the largest line integrals: no voxel model fits better, however clean the scan


def ray_variance(data: torch.Tensor) -> torch.Tensor:
    """The variance of each line integral in `data` (views, rows, columns), as bfloat16 to save memory.

    It is measured at several levels of attenuation from the finest detail, so it needs no dose, no unit and no
    model of the detector. Detail too fine for the pixels counts as noise, as it should.
    """
    sample = data[:: max(data.numel() // _SAMPLE_PIXELS, 1)]
    top = max(float(np.quantile(sample.cpu().numpy(), 0.999)), 1e-12)
    deviations = np.full(_LEVELS, _FLOOR * top)
    if min(data.shape[1:]) >= 3:
        detail = (sample.diff(n=2, dim=1).diff(n=2, dim=2).abs() / 6).cpu().numpy()
        levels = (_local_mean(sample)[:, 1:-1, 1:-1] * (_LEVELS / top)).clamp(0, _LEVELS - 1).int().cpu().numpy()
        found = [level for level in range(_LEVELS) if (levels == level).sum() >= 20]
        if found:
            measured = [np.median(detail[levels == level]) / 0.6745 for level in found]
            deviations = np.hypot(deviations, np.interp(range(_LEVELS), found, measured))
    table = np.exp(2 * np.interp(np.arange(256) * _LEVELS / 256 - 0.5, range(_LEVELS), np.log(deviations)))
    lookup, variance = torch.tensor(table).to(data), data.new_empty(data.shape, dtype=torch.bfloat16)
    for views, out in zip(data.split(16), variance.split(16), strict=True):
        out.copy_(lookup[(_local_mean(views) * (256 / top)).clamp_(0, 255).int()])
    return variance


def _local_mean(views: torch.Tensor) -> torch.Tensor:
    padded = F.pad(views, (1, 1, 1, 1), mode="replicate")
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9
