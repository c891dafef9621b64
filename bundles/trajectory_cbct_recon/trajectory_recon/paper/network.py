"""PreNet, RecoNet and PostNet, with back-projections inside (section 2)."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from monai.networks.nets.basic_unet import Down, TwoConv, UpCat
from torch import nn

from cbctkit.errors import InputError
from cbctkit.geometry import Grid, Trajectory
from cbctkit.images import Scan, Volume
from cbctkit.projection import Projector

STAGES = ("PreNet", "RecoNet", "PostNet")
REDUCTIONS = (1, 2, 4, 8, 16)
Bridge = Callable[[torch.Tensor], torch.Tensor]


class UNet(nn.Module):
    """Double convolutions with batch norm; it starts by giving zero. `bridges` act on the skips, finest first."""

    def __init__(self, dimensions: int, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        style: dict[str, Any] = {"act": ("relu", {"inplace": True}), "norm": "batch", "bias": False}
        pairs = list(pairwise(widths))
        self.first = TwoConv(dimensions, channels, widths[0], **style)
        self.downs = nn.ModuleList(Down(dimensions, fine, coarse, **style) for fine, coarse in pairs)
        self.ups = nn.ModuleList(UpCat(dimensions, coarse, fine, fine, **style) for fine, coarse in reversed(pairs))
        self.last = (nn.Conv2d if dimensions == 2 else nn.Conv3d)(widths[0], 1, 1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)
        self.layout = torch.channels_last if dimensions == 2 else torch.channels_last_3d
        self.to(memory_format=self.layout)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor, bridges: Sequence[Bridge] = ()) -> torch.Tensor:
        skips = [self.first(images.contiguous(memory_format=self.layout))]
        for down in self.downs:
            skips.append(down(skips[-1]))
        for level, bridge in enumerate(bridges):
            skips[level] = bridge(skips[level]).to(skips[level].dtype, memory_format=self.layout)
        features = skips.pop()
        for up in self.ups:
            features = up(features, skips.pop())
        return self.last(features).float()


class Backprojection:
    """The projector's adjoint at one reduction, divided by its response to ones: each voxel's mean over its rays."""

    def __init__(self, grid: Grid, trajectories: Sequence[Trajectory], factor: int, backend: str) -> None:
        coarse = grid.padded(0, -np.mod(grid.shape, factor)).resized(np.floor_divide(grid.shape, factor))
        self.projector = Projector(coarse, [reduced(trajectory, factor) for trajectory in trajectories], backend)

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        volumes = self.projector.adjoint(torch.cat([torch.ones_like(features[:, :1]), features], dim=1))
        weight = volumes[:, :1].detach()
        return volumes[:, 1:] / weight.maximum(0.05 * weight.amax(dim=(2, 3, 4), keepdim=True)).clamp(min=1e-12)


def reduced(trajectory: Trajectory, factor: int) -> Trajectory:
    """What pooling by `factor` leaves: the middle view of each group, on a panel of merged pixels."""
    (views, rows, columns), spare = np.divmod(trajectory.shape, factor)
    middles = trajectory[np.arange(views) * factor + factor // 2]
    return middles.padded((0, -spare[1]), (0, -spare[2])).resized((rows, columns))


class Cascade(nn.Module):
    """`widths` are the channels at the five scales. `backend` is the projector's, and no part of the weights."""

    def __init__(self, widths: Sequence[int] = (16, 32, 48, 64, 96), *, backend: str = "native") -> None:
        super().__init__()
        if len(widths) != len(REDUCTIONS):
            raise InputError(f"The cascade needs {len(REDUCTIONS)} widths, one for each scale, but got {widths}.")
        self.backend = backend
        self.prenet = UNet(2, 1, widths[:4])
        self.reconet = UNet(3, 1, widths)
        self.postnet = UNet(3, 3, widths[:3])

    def forward(self, projections: torch.Tensor, vectors: torch.Tensor, grid: Grid) -> dict[str, torch.Tensor]:
        """Each stage's attenuation per mm (batch, i, j, k), from line integrals (batch, views, rows, columns).

        `vectors` (batch, views, 4, 3) is each sample's own trajectory.
        """
        if min(*projections.shape[1:], *grid.shape) < REDUCTIONS[-1]:
            raise InputError(
                f"The cascade needs at least {REDUCTIONS[-1]} views, rows, columns and voxels along each axis, but got "
                f"projections of {tuple(projections.shape[1:])} and a grid of {grid.shape}."
            )
        trajectories = [Trajectory(projections.shape[2:], each) for each in vectors.cpu().numpy()]
        bridges = [Backprojection(grid, trajectories, factor, self.backend) for factor in REDUCTIONS]
        scale = projections.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-12)
        data = (projections / scale)[:, None]
        filtered = self.prenet(data.flatten(0, 2)[:, None]).view_as(data)
        plain, first = bridges[0](torch.cat([data, filtered], dim=1)).chunk(2, dim=1)
        second = self.reconet(data, bridges)
        third = second + self.postnet(torch.cat([first, second, plain], dim=1))
        per_mm = 2 * scale / float(grid.size_mm.max())
        return {stage: volume[:, 0] * per_mm for stage, volume in zip(STAGES, (first, second, third), strict=True)}

    @torch.no_grad()
    def stages(self, scan: Scan, grid: Grid) -> dict[str, Volume]:
        outputs = self(scan.data[None], torch.tensor(scan.trajectory.vectors)[None], grid)
        return {stage: Volume(volume[0], grid, "1/mm") for stage, volume in outputs.items()}

    def reconstruct(self, scan: Scan, grid: Grid) -> Volume:
        """PostNet's result. The learned filters suit scans of about the sizes that they were trained on."""
        return self.stages(scan, grid)[STAGES[-1]]
