"""For each voxel: how to adjust each image, how much to take from the CBCT, and what to add."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from cbctkit.images import AIR_HU
from cbctkit.workflows.convolution import Convolution
from cbctkit.workflows.devices import fast_dtype, fast_precision
from sct_fusion.clues import CBCT_STEPS, CT_STEPS, FEATURES, Clues

STRIDE = 8  # every axis of the input must be a multiple of this
REACH = 64  # voxels; what lies further away has no measurable effect


class FusionNetwork(nn.Module):
    """A U-Net without normalisation, so a tile gives what the whole volume would. It does most work at half size."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 96)) -> None:
        super().__init__()
        pairs = list(pairwise(widths))
        self.stem = Convolution(FEATURES, widths[0])
        self.down = nn.ModuleList(nn.Sequential(nn.Conv3d(a, b, 2, stride=2), _Block(b)) for a, b in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, stride=2) for a, b in pairs)
        self.merge = nn.ModuleList(map(_Block, widths[:-1]))
        self.head = nn.Conv3d(widths[0], 2 + CT_STEPS + CBCT_STEPS, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """HU and the CBCT's share of it (batch, 2, i, j, k), from `WorkingPair.channels` (batch, 5, i, j, k)."""
        with torch.autocast(images.device.type, enabled=False):
            clues = Clues.of(images.float())
        with fast_precision(images.device):
            outputs = self._u_net(clues.features.to(fast_dtype(images.device)))
        trust, addition, *gains = outputs.to(torch.float32, memory_format=torch.contiguous_format).unbind(dim=1)
        ct, cbct = _stepped(clues.ct, clues.ct_steps, gains), _stepped(clues.cbct, clues.cbct_steps, gains[CT_STEPS:])
        share = torch.sigmoid(2 * trust)
        return torch.stack([torch.lerp(ct, cbct, share) + 40 * addition * (1 + addition.abs()), share], dim=1)

    def _u_net(self, features: torch.Tensor) -> torch.Tensor:
        skips = [self.stem(features.contiguous(memory_format=torch.channels_last_3d)).relu_()]
        for down in self.down:
            skips.append(down(skips[-1]))
        hidden = skips.pop()
        for up, merge in zip(self.up[::-1], self.merge[::-1], strict=True):
            hidden = merge(up(hidden) + skips.pop())
        return self.head(hidden)

    @torch.no_grad()
    def predict(self, images: torch.Tensor, *, tile_voxels: int = 6_000_000) -> tuple[torch.Tensor, torch.Tensor]:
        """`forward` for one volume (5, i, j, k) of any size, in overlapping tiles of at most about `tile_voxels`."""
        shape = images.shape[1:]
        padding = [side for count in reversed(shape) for side in (0, -count % STRIDE)]
        hu, share = self._tiled(F.pad(images, padding, mode="replicate"), tile_voxels)[:, *map(slice, shape)]
        return hu.clamp(min=AIR_HU), share

    def _tiled(self, images: torch.Tensor, tile_voxels: int) -> torch.Tensor:
        axis = max((1, 2, 3), key=images.size)
        length = images.shape[axis]
        if images[0].numel() <= tile_voxels or length < 3 * REACH:
            return self(images[None])[0]
        cut = length // 2 // STRIDE * STRIDE
        first = self._tiled(images.narrow(axis, 0, cut + REACH), tile_voxels)
        second = self._tiled(images.narrow(axis, cut - REACH, length - cut + REACH), tile_voxels)
        return torch.cat([first.narrow(axis, 0, cut), second.narrow(axis, REACH, length - cut)], dim=axis)


def _stepped(image: torch.Tensor, steps: list[torch.Tensor], gains: list[torch.Tensor]) -> torch.Tensor:
    for step, gain in zip(steps, gains, strict=False):
        image = image.addcmul(gain, step)
    return image


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Convolution(width, width), Convolution(width, width)
        self.second.weight.data *= 0.05  # training would silence a block that starts as loud noise

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.second(self.first(hidden.relu()).relu_())
