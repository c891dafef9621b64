"""Scores of an image against a reference: tensors in, floats out."""

from cbctkit.metrics.intensity import mae, mse, psnr, ssim, ssim_map
from cbctkit.metrics.overlap import dice
from cbctkit.metrics.synthrad import synthrad_scores

__all__ = ["dice", "mae", "mse", "psnr", "ssim", "ssim_map", "synthrad_scores"]
