import torch
from torch import nn

from cbctkit.workflows.idleness import idleness


def test_only_silent_channels_are_raised():
    torch.manual_seed(0)
    network, images = nn.Sequential(nn.Conv3d(2, 2, 3), nn.ReLU(inplace=True)), torch.randn(1, 2, 9, 9, 9)
    network[0].bias.data = torch.tensor([0.0, -9.0])
    with idleness(network) as terms:
        outputs = network(images)
    network(images)
    assert len(terms) == 1 and not outputs[:, 1].any()
    terms[0].backward()
    assert network[0].bias.grad[0] == 0 > network[0].bias.grad[1]
