import numpy as np
import pytest
import torch

from cbctkit.geometry import Grid
from cbctkit.images import WATER_PER_MM, Volume, resample
from trajectory_recon.training.couches import on_another_couch


@pytest.mark.parametrize("flips", [(1, 1, 1), (-1, -1, 1)])
def test_the_couch_is_replaced_and_the_patient_is_not(flips):
    grid = Grid.centered((120, 100, 8), 3).moved(np.diag([*flips, 1]))
    x, y, _ = grid.points().unbind(-1)
    body, old_couch = torch.hypot(x / 130, y / 80) < 1, (y + 120).abs() < 2
    ct = Volume(WATER_PER_MM * (body + 5.0 * old_couch), grid, "1/mm")
    found = resample(on_another_couch(ct, np.random.default_rng(0)), grid).data / WATER_PER_MM
    torch.testing.assert_close(found[y > -50], body[y > -50].float(), atol=1e-3, rtol=0)
    torch.testing.assert_close(found[body], torch.ones_like(found[body]), atol=1e-3, rtol=0)
    assert found.max() < 4
    assert found[y < -85].max() > 0.4
    torch.testing.assert_close(found[..., 1], found[..., -2], atol=1e-3, rtol=0)
