"""A 3D image with its grid and unit."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

from cbctkit.errors import InputError, require_choice
from cbctkit.geometry import Grid

Unit = Literal["HU", "1/mm", "arbitrary"]
AIR_HU = -1000.0
WATER_PER_MM = 0.02  # at about 60 keV, the mean energy of a kV cone beam


def require_finite(data: torch.Tensor, what: str) -> None:
    """Refuse NaN and infinity, and name the first one's index."""
    if not torch.stack(data.detach().aminmax()).isfinite().all():
        bad = (~data.isfinite()).nonzero()
        raise InputError(
            f"Found NaN or infinity in {what}: {len(bad)} values, the first at index {tuple(bad[0].tolist())}."
        )


@dataclass(frozen=True, eq=False)
class Volume:
    """`data` is finite float32 of shape (i, j, k), on `grid`."""

    data: torch.Tensor
    grid: Grid
    unit: Unit = "arbitrary"

    def __post_init__(self) -> None:
        require_choice("unit", self.unit, get_args(Unit))
        if tuple(self.data.shape) != self.grid.shape:
            raise InputError(f"The volume has shape {tuple(self.data.shape)} but its grid has {self.grid.shape}.")
        object.__setattr__(self, "data", self.data.float())
        require_finite(self.data, "the volume")

    def with_data(self, data: torch.Tensor) -> "Volume":
        return replace(self, data=data)

    def to(self, device: torch.device | str) -> "Volume":
        return self.with_data(self.data.to(device))

    def to_hu(self, water_per_mm: float = WATER_PER_MM) -> "Volume":
        if self._known_unit() == "HU":
            return self
        return Volume(self.data * (1000 / water_per_mm) - 1000, self.grid, "HU")

    def to_attenuation(self, water_per_mm: float = WATER_PER_MM) -> "Volume":
        """Attenuation per mm. Values below -1000 HU become 0."""
        if self._known_unit() == "1/mm":
            return self
        return Volume((self.data + 1000).clamp_(min=0) * (water_per_mm / 1000), self.grid, "1/mm")

    def _known_unit(self) -> Unit:
        if self.unit == "arbitrary":
            raise InputError("The volume's unit is unknown, so it cannot be converted. Give one in HU or 1/mm.")
        return self.unit
