import math

import numpy as np
import pytest
import torch

from cbctkit.errors import InputError
from cbctkit.metrics import dice, mae, mse, psnr, ssim, synthrad_scores


def ssim_of_one_window(x, y, data_range):
    (variance_x, covariance), (_, variance_y) = np.cov(x.ravel(), y.ravel())
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    luminance = (2 * x.mean() * y.mean() + c1) / (x.mean() ** 2 + y.mean() ** 2 + c1)
    return luminance * (2 * covariance + c2) / (variance_x + variance_y + c2)


def test_errors_count_only_the_mask():
    image, reference = torch.tensor([1.0, -3.0, 50.0]), torch.tensor([0.0, 0.0, 10.0])
    mask = torch.tensor([1, 1, 0])
    assert mae(image, reference, mask) == 2
    assert mse(image, reference, mask) == 5
    assert psnr(image, reference, mask) == pytest.approx(10 * math.log10(100 / 5))
    assert math.isnan(mae(image, reference, mask * 0))
    assert psnr(image, image) == math.inf


def test_ssim_follows_its_definition():
    rng = np.random.default_rng(0)
    reference = rng.normal(1000, 30, (9, 10, 11))
    image = 0.9 * reference + rng.normal(0, 20, reference.shape)
    mask = torch.zeros(reference.shape)
    mask[4, 3, 7] = 1
    window = np.s_[1:8, 0:7, 4:11]
    expected = ssim_of_one_window(image[window], reference[window], 500)
    assert ssim(torch.tensor(image), torch.tensor(reference), mask, data_range=500) == pytest.approx(expected, rel=1e-4)


def test_synthrad_clips_for_psnr_but_not_for_mae():
    reference = torch.full((8, 8, 8), 2900.0)
    scores = synthrad_scores(reference + 500, reference, torch.ones(8, 8, 8))
    assert scores["mae"] == 500
    assert scores["psnr"] == pytest.approx(20 * math.log10(4024 / 100))


def test_dice():
    assert dice(torch.tensor([1, 1, 1, 0]), torch.tensor([0, 0, 1, 1])) == pytest.approx(0.4)
    assert math.isnan(dice(torch.zeros(3), torch.zeros(3)))


def test_bad_shapes_are_refused():
    with pytest.raises(InputError, match="one shape"):
        mae(torch.zeros(3, 1), torch.zeros(3, 3))
    with pytest.raises(InputError, match="at least 7"):
        ssim(torch.zeros(8, 8, 3), torch.zeros(8, 8, 3))
