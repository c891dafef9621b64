import copy
from pathlib import Path

import pytest
import torch

from cbctkit.errors import InputError
from cbctkit.workflows.weights import load_weights, strictly_loaded

GOOD = {"weight": torch.ones(1, 2), "bias": torch.zeros(1)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": GOOD}, "do not fit"),
        ({"weight": GOOD["weight"]}, "'bias'"),
        (GOOD | {"weight": torch.ones(2, 2)}, "'weight'"),
        (GOOD | {"extra": torch.ones(1)}, "'extra'"),
        (GOOD | {"bias": torch.tensor([torch.nan])}, "NaN"),
        (GOOD | {"bias": Path("an object")}, "more than tensors"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(InputError, match=message):
        load_weights(torch.nn.Linear(2, 1), tmp_path / "model.pt")


def test_missing_and_damaged_files_are_refused(tmp_path):
    path = tmp_path / "model.pt"
    with pytest.raises(InputError, match="no weights"):
        load_weights(torch.nn.Linear(2, 1), path)
    torch.save(GOOD, path)
    for content in (path.read_bytes()[:200], b"", b"version https://git-lfs"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            load_weights(torch.nn.Linear(2, 1), path)


def test_a_host_cannot_load_loosely():
    network = copy.deepcopy(strictly_loaded(torch.nn.Linear(2, 1)))
    network.load_state_dict(GOOD, strict=False)
    with pytest.raises(InputError, match="'bias'"):
        network.load_state_dict({"weight": GOOD["weight"]}, strict=False)
