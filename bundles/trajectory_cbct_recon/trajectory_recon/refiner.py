"""The U-Net that all stages share. It sees volumes only, never a detector."""

import torch
import torch.nn.functional as F
from torch import nn

from cbctkit.workflows.convolution import Convolution

STRIDE = 4  # of the coarsest level
REACH = 24  # voxels; no output depends on an input further away


class Refiner(nn.Module):
    """Maps (batch, inputs, i, j, k) to (batch, outputs, i, j, k), for any size. It starts as the zero function.

    It has no normalisation, so a tile with a margin of `REACH` gives what the whole volume would.
    """

    def __init__(self, inputs: int, outputs: int, widths: tuple[int, int, int] = (16, 48, 96)) -> None:
        super().__init__()
        fine, middle, coarse = widths
        self.encode_fine = nn.Sequential(Convolution(inputs, fine), nn.ReLU(inplace=True), Convolution(fine, fine))
        self.encode_middle = nn.Sequential(nn.Conv3d(fine, middle, 2, 2), _Residual(middle))
        self.bottom = nn.Sequential(
            nn.Conv3d(middle, coarse, 2, 2), _Residual(coarse), nn.ConvTranspose3d(coarse, middle, 2, 2)
        )
        self.decode_middle = nn.Sequential(_Residual(middle), nn.ConvTranspose3d(middle, fine, 2, 2))
        self.decode_fine = nn.Sequential(nn.ReLU(), Convolution(fine, fine), nn.ReLU(inplace=True))
        self.head = nn.Conv3d(fine, outputs, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
                layer.weight.data *= 1.5  # PyTorch's default would starve the deeper levels at first
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, features: torch.Tensor, mirrored: tuple[int, ...] = ()) -> torch.Tensor:
        """The U-Net sees the axes `mirrored` backwards, so that it errs differently."""
        i, j, k = features.shape[2:]
        padded = F.pad(features, (0, -k % STRIDE, 0, -j % STRIDE, 0, -i % STRIDE))
        fine = self.encode_fine(padded.flip(mirrored).contiguous(memory_format=torch.channels_last_3d))
        middle = self.encode_middle(fine)
        fine = self.decode_middle(self.bottom(middle).add_(middle)).add_(fine)
        return self.head(fine + self.decode_fine(fine)).flip(mirrored)[..., :i, :j, :k]


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.ReLU(), Convolution(width, width), nn.ReLU(inplace=True), Convolution(width, width))
        self.get_parameter("3.weight").data *= 0.05  # training would silence a block that starts as loud noise

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input).add_(input)
