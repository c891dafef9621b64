"""Projections with their trajectory."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from cbctkit.errors import InputError
from cbctkit.geometry import Trajectory
from cbctkit.images.volume import require_finite


@dataclass(frozen=True, eq=False)
class Scan:
    """`data` holds line integrals of attenuation (no unit): finite float32 of shape (views, rows, columns)."""

    data: torch.Tensor
    trajectory: Trajectory

    def __post_init__(self) -> None:
        if self.data.shape[1:] != self.trajectory.detector_shape:
            raise InputError(
                f"The projections have shape {tuple(self.data.shape)} but the trajectory expects "
                f"(views, rows, columns) = {self.trajectory.shape}."
            )
        if len(self.data) != len(self.trajectory):
            raise InputError(
                f"The scan has {len(self.data)} views but its geometry has {len(self.trajectory)}. "
                "Check that both files come from one acquisition."
            )
        object.__setattr__(self, "data", self.data.float())
        require_finite(self.data, "the projections")

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, views: slice | np.ndarray | list[int]) -> "Scan":
        return Scan(self.data[views], self.trajectory[views])

    def with_data(self, data: torch.Tensor) -> "Scan":
        return replace(self, data=data)

    def binned(self, rows: int, columns: int) -> "Scan":
        """Blocks of pixels averaged; the last rows and columns are dropped if they do not fill a block."""
        if rows == columns == 1:
            return self
        return Scan(F.avg_pool2d(self.data, (rows, columns)), self.trajectory.binned(rows, columns))

    def to(self, device: torch.device | str) -> "Scan":
        return self.with_data(self.data.to(device))
