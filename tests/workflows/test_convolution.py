import pytest
import torch
import torch.nn.functional as F

from cbctkit.workflows.convolution import Convolution


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 1), (6, 4, 7), (7, 1, 3), (12, 8, 8), (17, 9, 5)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=["first", "last"])
def test_inference_gives_the_plain_convolution(shape, layout):
    torch.manual_seed(0)
    layer, images = Convolution(5, 9), torch.randn(1, 5, *shape).contiguous(memory_format=layout)
    with torch.no_grad():
        expected = F.conv3d(images.double(), layer.weight.double(), layer.bias.double(), padding=1)
        torch.testing.assert_close(layer(images).double(), expected, atol=3e-5, rtol=0)
