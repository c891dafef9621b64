from operator import attrgetter

import numpy as np
import pytest
import torch

from cbctkit.errors import InputError
from cbctkit.workflows import pool
from cbctkit.workflows.pool import Draw, Example, Pool
from sct_fusion.training.examples import make_examples

CPU = torch.device("cpu")


def numbered(draw):
    return [Example(torch.zeros(1, 5, 5, 10), draw.seed)]


def test_without_workers_draws_are_frequent_at_first_and_the_oldest_leave(monkeypatch):
    monkeypatch.setattr(pool, "_CPU_BYTES", 4 * 1000)
    examples = Pool(steps_per_draw=16, workers=0)
    for step in range(50):
        examples.refresh(numbered, Draw([], step), CPU)
    assert list(map(attrgetter("notes"), examples.examples)) == [18, 21, 32, 48]


def test_a_patch_stays_inside_and_is_mirrored_in_every_way():
    np.random.seed(0)
    example = Example(torch.arange(4.0**3).view(1, 4, 4, 4), None)
    patches = {tuple(example.patch(np.array([-3, 9, 1]), (2, 2, 2)).flatten().tolist()) for _ in range(200)}
    assert len(patches) == 16
    assert {frozenset(patch) for patch in patches} == {frozenset(example.layers[0, :2, 2:, 1:3].flatten().tolist())}


def test_a_workers_error_reaches_the_training_process(tmp_path):
    missing = {"image": tmp_path / "cbct.nii", "label": tmp_path / "ct.nii"}
    with pytest.raises(InputError, match=r"cbct\.nii"):
        Pool(steps_per_draw=1, workers=1).refresh(make_examples, Draw([missing], 0), CPU)
