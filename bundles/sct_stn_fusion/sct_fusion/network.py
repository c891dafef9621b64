"""For each voxel: how much to sharpen each image, how much to take from the CBCT, and what to add."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from cbctkit.images import AIR_HU

STRIDE = 8  # every axis of the input must be a multiple of this
REACH = 48  # no output depends on a voxel further away than this


class FusionNetwork(nn.Module):
    """A U-Net without normalisation, so a tile gives what the whole volume would. It does most work at half size."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 96)) -> None:
        super().__init__()
        pairs = list(pairwise(widths))
        self.stem = nn.Conv3d(8, widths[0], 3, padding=1)
        self.down = nn.ModuleList(nn.Sequential(nn.Conv3d(a, b, 2, stride=2), _Block(b)) for a, b in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, stride=2) for a, b in pairs)
        self.merge = nn.ModuleList([nn.Conv3d(widths[0], widths[0], 3, padding=1), *map(_Block, widths[1:-1])])
        self.head = nn.Conv3d(widths[0], 8, 1)
        nn.init.zeros_(self.head.weight)
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """HU and the CBCT's share of it (batch, 2, i, j, k), from `WorkingPair.channels` (batch, 5, i, j, k)."""
        rough, corrected, ct, field, has_ct = images.unbind(dim=1)
        other = torch.lerp(corrected.clamp(max=0), ct, has_ct)
        features = [
            corrected.clamp(max=3000) / 700,
            torch.tanh(corrected / 150),
            has_ct * ct.clamp(max=3000) / 700,
            has_ct * torch.tanh(ct / 150),
            has_ct * field * torch.tanh((corrected - ct) / 200) * 2,
            (rough - corrected).clamp(-1000, 1000) / 500,
            1 - field,
            1 - has_ct,
        ]
        skips = [self.stem(torch.stack(features, dim=-1).movedim(-1, 1)).relu_()]
        for down in self.down:
            skips.append(down(skips[-1]))
        hidden = skips.pop()
        for up, merge in zip(self.up[::-1], self.merge[::-1], strict=True):
            hidden = merge(up(hidden) + skips.pop())
        trust, addition, *gains = self.head(hidden.relu_()).float().contiguous().unbind(dim=1)
        other, corrected = _sharpened(other, gains[:3]), _sharpened(corrected, gains[3:])
        share = torch.sigmoid(2 * trust)
        return torch.stack([torch.lerp(other, corrected, share) + 40 * addition * (1 + addition.abs()), share], dim=1)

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


def _sharpened(image: torch.Tensor, gains: list[torch.Tensor]) -> torch.Tensor:
    """`image` plus multiples of its finest detail in and across the slice, and of the next coarser."""
    in_slice = _blurred(image, (1, 2))
    blurred = _blurred(in_slice, (3,))
    details = (image - in_slice, in_slice - blurred, blurred - _blurred(blurred, (1, 2, 3) * 2))
    for gain, detail in zip(gains, details, strict=True):
        image = image.addcmul(gain, detail)
    return image


def _blurred(image: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    for axis in axes:
        padded = torch.cat([image.narrow(axis, 0, 1), image, image.narrow(axis, -1, 1)], axis)
        image = (padded.narrow(axis, 0, image.shape[axis]) + padded.narrow(axis, 2, image.shape[axis])) / 4 + image / 2
    return image


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv3d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.second(self.first(hidden.relu()).relu_())
