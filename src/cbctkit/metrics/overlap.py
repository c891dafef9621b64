"""Agreement of two regions."""

import torch

from cbctkit.metrics.intensity import require_same_shape


def dice(region: torch.Tensor, reference: torch.Tensor) -> float:
    """Dice coefficient of the voxels that are positive in each; NaN if both are empty."""
    require_same_shape(region, reference)
    region, reference = region > 0, reference > 0
    return float(2 * (region & reference).sum() / (region.sum() + reference.sum()))
