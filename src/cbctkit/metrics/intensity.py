"""Voxel-wise and structural differences. Every score is NaN over an empty mask."""

import torch

from cbctkit.errors import InputError


def require_same_shape(*tensors: torch.Tensor | None) -> None:
    """Refuse shapes that would otherwise broadcast silently."""
    shapes = [tuple(tensor.shape) for tensor in tensors if tensor is not None]
    if len(set(shapes)) > 1:
        raise InputError(f"Images and masks must have one shape, but have {shapes}. Resample them to one grid.")


def mae(image: torch.Tensor, reference: torch.Tensor, mask: torch.Tensor | None = None) -> float:
    """Mean absolute error, over the voxels where `mask` is positive."""
    require_same_shape(image, reference, mask)
    return _mean((image.float() - reference.float()).abs(), mask)


def mse(image: torch.Tensor, reference: torch.Tensor, mask: torch.Tensor | None = None) -> float:
    """Mean squared error, over the voxels where `mask` is positive."""
    require_same_shape(image, reference, mask)
    return _mean((image.float() - reference.float()).square(), mask)


def psnr(
    image: torch.Tensor, reference: torch.Tensor, mask: torch.Tensor | None = None, *, data_range: float | None = None
) -> float:
    """Peak signal-to-noise ratio in dB. `data_range` defaults to the whole reference's maximum minus its minimum."""
    error = torch.tensor(mse(image, reference, mask), dtype=torch.float64)
    return float(10 * torch.log10(_range(reference, data_range) ** 2 / error))


def ssim(
    image: torch.Tensor,
    reference: torch.Tensor,
    mask: torch.Tensor | None = None,
    *,
    data_range: float | None = None,
    window: int = 7,
) -> float:
    """Mean of `ssim_map` over the windows whose centre is in `mask`. `data_range` defaults as in `psnr`."""
    require_same_shape(image, reference, mask)
    similarity = ssim_map(image.float(), reference.float(), data_range=_range(reference, data_range), window=window)
    i, j, k = (slice(window // 2, window // 2 + count) for count in similarity.shape[-3:])
    return _mean(similarity, None if mask is None else mask[..., i, j, k])


def ssim_map(image: torch.Tensor, reference: torch.Tensor, *, data_range: float, window: int = 7) -> torch.Tensor:
    """Structural similarity (Wang et al. 2004) of every whole cubic window in the last three axes; differentiable.

    The window is uniform and the covariance is the sample's, as in scikit-image.
    """
    if image.ndim < 3 or min(image.shape[-3:]) < window:
        raise InputError(f"SSIM needs three axes of at least {window} voxels, but got {tuple(image.shape)}.")
    offset = reference.detach().mean()  # keeps the variances precise in float32
    x, y = image - offset, reference - offset
    mean_x, mean_y, mean_squares, mean_xy = (_window_mean(term, window) for term in (x, y, x * x + y * y, x * y))
    unbiased = window**3 / (window**3 - 1)
    variances = unbiased * (mean_squares - mean_x**2 - mean_y**2)
    covariance = unbiased * (mean_xy - mean_x * mean_y)
    mean_x, mean_y = mean_x + offset, mean_y + offset
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    return (2 * mean_x * mean_y + c1) / (mean_x**2 + mean_y**2 + c1) * (2 * covariance + c2) / (variances + c2)


def _window_mean(data: torch.Tensor, window: int) -> torch.Tensor:
    for axis in (-3, -2, -1):
        count = data.shape[axis] - window + 1
        data = sum((data.narrow(axis, start, count) for start in range(1, window)), data.narrow(axis, 0, count))
    return data / window**3


def _range(reference: torch.Tensor, data_range: float | None) -> float:
    return float(reference.max()) - float(reference.min()) if data_range is None else data_range


def _mean(values: torch.Tensor, mask: torch.Tensor | None) -> float:
    values = values.detach()
    return float((values if mask is None else values[mask > 0]).mean())
