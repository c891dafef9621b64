import pytest
import torch
from torch import nn

from cbctkit.workflows.muon import Muon


@pytest.mark.parametrize(("inputs", "outputs"), [(8, 8), (96, 8), (96, 96)])
def test_a_step_moves_the_outputs_of_narrow_and_wide_layers_alike(inputs, outputs):
    torch.manual_seed(0)
    layer, positive = nn.Conv3d(inputs, outputs, 3, bias=False), torch.ones(1, inputs, 3, 3, 3)
    before = layer(positive)
    before.sum().backward()
    Muon(layer.parameters(), lr=0.001).step()
    assert 0.005 < (before - layer(positive)).mean() < 0.015
