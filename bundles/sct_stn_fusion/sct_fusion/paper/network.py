"""The spatial transformer and the U-Net (section 2)."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from monai.networks.nets.basic_unet import Down, TwoConv, UpCat
from torch import nn

from cbctkit.errors import InputError, require_choice
from cbctkit.images import AIR_HU, Volume, resample
from sct_fusion.paper.sampling import downsampled, roughly_in_hu, to_hu, to_units, upright

VARIANTS = ("paper_base", "paper_mm", "paper_mm_stn")
_AIR = -1.0
_LEAST_BFLOAT16_LENGTH = 24  # oneDNN's gradients are garbage at a level whose first axis is two voxels long


class SpatialTransformer(nn.Module):
    """Predicts an affine map from a CT and a CBCT, starting at the identity. Features are pooled to `pooled`³."""

    def __init__(self, pooled: int = 4) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv3d(2, 16, 7, padding=3), nn.MaxPool3d(2), nn.ReLU()),
            *(nn.Conv3d(16, 32, 5, padding=2), nn.ReLU()),
            *(nn.Conv3d(32, 64, 3, padding=1), nn.ReLU()),
        )
        self.pool = nn.AdaptiveAvgPool3d(pooled)
        self.hidden, self.affine = nn.Linear(64 * pooled**3, 32), nn.Linear(32, 12)
        nn.init.zeros_(self.affine.weight)
        self.affine.bias.data = torch.eye(3, 4).flatten()

    def forward(self, pair: torch.Tensor) -> torch.Tensor:
        """(batch, 3, 4) in `affine_grid`'s coordinates, from CBCT points to CT points."""
        features = self.features(pair.contiguous(memory_format=torch.channels_last_3d))
        with torch.autocast(pair.device.type, enabled=False):  # bfloat16 cannot hold a position to a voxel
            return self.affine(self.hidden(self.pool(features.float()).flatten(1)).relu()).view(-1, 3, 4)


def warped(ct: torch.Tensor, affine: torch.Tensor) -> torch.Tensor:
    """`ct` (batch, 1, i, j, k) sampled through `affine`; space outside it is air."""
    with torch.autocast(ct.device.type, enabled=False):
        positions = F.affine_grid(affine, list(ct.shape), align_corners=False)
        return F.grid_sample(ct - _AIR, positions, align_corners=False) + _AIR


class UNet(nn.Module):
    """Double convolutions with batch norm and ReLU, max pooling down and transposed convolutions up."""

    def __init__(self, channels: int, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        style: dict[str, Any] = {"act": "relu", "norm": "batch", "bias": False}
        pairs = list(pairwise(widths))
        self.first = TwoConv(3, channels, widths[0], **style)
        self.downs = nn.ModuleList(Down(3, fine, coarse, **style) for fine, coarse in pairs)
        self.ups = nn.ModuleList(UpCat(3, coarse, fine, fine, **style) for fine, coarse in reversed(pairs))
        self.last = nn.Conv3d(widths[0], 1, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.shape[2] < _LEAST_BFLOAT16_LENGTH and torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self(images)
        skips = [self.first(images.contiguous(memory_format=torch.channels_last_3d))]
        for down in self.downs:
            skips.append(down(skips[-1]))
        features = skips.pop()
        for up in self.ups:
            features = up(features, skips.pop())
        with torch.autocast(images.device.type, enabled=False):
            return self.last(features.float())


class PaperNetwork(nn.Module):
    """One of `VARIANTS`. `voxel_mm` and `downsampling`, the lattice of `synthesize`, are saved with the weights."""

    lattice: torch.Tensor

    def __init__(self, variant: str, *, voxel_mm: float | None = None, downsampling: int = 2) -> None:
        super().__init__()
        require_choice("variant", variant, VARIANTS)
        self.variant = variant
        self.unet = UNet(1 if variant == "paper_base" else 2)
        self.transformer = SpatialTransformer() if variant == "paper_mm_stn" else None
        self.register_buffer("lattice", torch.tensor([voxel_mm or 0.0, downsampling]))
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, cbct: torch.Tensor, ct: torch.Tensor) -> dict[str, torch.Tensor]:
        """Images are (batch, 1, i, j, k) in `to_units`. Gives "sct"; a transformer adds "affine" and "warped_ct"."""
        outputs = {}
        if self.transformer is not None:
            outputs["affine"] = self.transformer(torch.cat([ct, cbct], dim=1))
            outputs["warped_ct"] = ct = warped(ct, outputs["affine"])
        return outputs | {"sct": self.unet(cbct if self.variant == "paper_base" else torch.cat([ct, cbct], dim=1))}

    @torch.no_grad()
    def synthesize(self, cbct: Volume, planning_ct: Volume | None) -> Volume:
        """HU on the CBCT's grid. As in the paper, both volumes must already share a world frame, roughly."""
        grid, factor = upright(cbct.grid, float(self.lattice[0]) or None), int(self.lattice[1])
        image = downsampled(roughly_in_hu(cbct), grid, factor)
        require_size(image.grid.shape)
        ct = image if self.variant == "paper_base" else downsampled(_overlapping(planning_ct, cbct), grid, factor)
        hu = to_hu(self(*(to_units(each.data)[None, None] for each in (image, ct)))["sct"])
        padded = F.pad(hu, (1, 1) * 3, mode="replicate")[0, 0]
        return resample(Volume(padded, image.grid.padded(1, 1), "HU"), cbct.grid)


class CtOnly(nn.Module):
    """The baseline that hands back the planning CT as it lies."""

    variant = "ct_only"

    def forward(self, cbct: torch.Tensor, ct: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"sct": ct}

    def synthesize(self, cbct: Volume, planning_ct: Volume | None) -> Volume:
        return resample(_overlapping(planning_ct, cbct), cbct.grid)


def require_size(shape: tuple[int, ...]) -> None:
    if min(shape) < 8 or max(shape) < 16:
        raise InputError(f"The paper's U-Net needs at least 16 × 8 × 8 voxels, but got {shape}. Lower --downsampling.")


def _overlapping(planning_ct: Volume | None, cbct: Volume) -> Volume:
    if planning_ct is None:
        raise InputError("This variant needs a planning CT. Give one, or use paper_base.")
    if resample(planning_ct, cbct.grid.resized(16), antialias=False).data.max() < AIR_HU / 2:
        raise InputError("The paper's method needs a planning CT that overlaps the CBCT. Align them roughly first.")
    return planning_ct
