"""Without a GPU, a second CPU device stands in for one, and refuses what CUDA would: mixing with the first."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from cbctkit.io import read_volume
from cbctkit.workflows.pool import Draw
from sct_fusion.methods import synthesize
from sct_fusion.network import FusionNetwork
from trajectory_recon.methods import METHODS, reconstruct
from trajectory_recon.network import UnrolledNetwork
from trajectory_recon.training.replay import Replay
from trajectory_recon.training.scenes import simulate_scene

HOST, OTHER = torch.device("cpu"), torch.device("cpu", 1)
FOLLOW_THEIR_FIRST = ("__getitem__", "__setitem__", "copy_", "new_tensor", "expand_as", "to_detector", "to_volume")


def is_away(tensor):
    return getattr(tensor, "is_away", False)


class TwoDevices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__:
            return OTHER if is_away(args[0]) else HOST
        name, leaves = function.__name__, tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)] + [HOST] * (name == "cpu")
        away = any(map(is_away, tensors))
        assert not (away and name in ("numpy", "__array__")), "NumPy got a tensor of the other device"
        if devices:
            away = devices[0] == OTHER
        elif name == "to" or name in FOLLOW_THEIR_FIRST:
            away = is_away(tensors[-1 if name == "to" else 0])
        else:
            assert not away or all(is_away(each) or not each.ndim for each in tensors), f"{name} mixes devices"
        result = function(*args, **kwargs or {})
        if name in ("to", "cpu") and result is args[0]:
            result = result.clone()
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and not any(leaf is each for each in tensors):
                leaf.is_away = away
        return result


def moved(network):
    for parameter in network.parameters():
        parameter.is_away = True
    return network


@pytest.mark.parametrize("mistake", [np.asarray, lambda away: away + torch.ones(3)])
def test_the_stand_in_refuses_mixing(mistake):
    with TwoDevices(), pytest.raises(AssertionError, match="device"):
        mistake(2 * torch.ones(3, device=OTHER))


def test_reconstruction_and_its_training_stay_on_the_device():
    network, draw = moved(UnrolledNetwork(stages=1)), Draw([], seed=1)
    with TwoDevices():
        scan, truth = simulate_scene(draw, 16**3, OTHER)
        for method in METHODS:
            assert reconstruct(scan, truth.grid, method=method, network=network).volume.data.device == OTHER
        assert Replay(16**3, 1, patch_shapes=[(16, 16, 8)])(network, draw)["loss"].device == OTHER


def test_synthesis_stays_on_the_device(pair_case):
    cbct, planning_ct = (read_volume(pair_case / f"{name}.nii.gz", unit="HU") for name in ("cbct", "planning_ct"))
    network = moved(FusionNetwork())
    with TwoDevices():
        assert synthesize(cbct.to(OTHER), planning_ct.to(OTHER), network=network).volume.data.device == OTHER
