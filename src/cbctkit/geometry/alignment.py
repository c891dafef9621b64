"""A map from points of a fixed image to points of a moving one."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from cbctkit.errors import InputError
from cbctkit.geometry.grid import Grid, checked_affine, transform_points
from cbctkit.geometry.sampling import sample_at, sample_on, world_to_sampler


@dataclass(frozen=True, eq=False)
class Alignment:
    """Maps the fixed world point x to the moving world point `matrix` · (x + displacement(x)).

    `displacement` is (3, i, j, k) on `grid`, in RAS mm, and keeps its border value outside it.
    """

    matrix: np.ndarray = field(default_factory=lambda: np.eye(4))
    displacement: torch.Tensor | None = None
    grid: Grid | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "matrix", checked_affine(self.matrix, "An alignment's matrix"))
        if self.displacement is not None and (self.grid is None or self.displacement.shape != (3, *self.grid.shape)):
            raise InputError(f"A displacement of shape {tuple(self.displacement.shape)} must be (3, *grid.shape).")

    def __call__(self, points: torch.Tensor) -> torch.Tensor:
        """Moving points (..., 3) of fixed points (..., 3)."""
        return transform_points(self.matrix, points + self._displacement_at(points))

    def points_of(self, grid: Grid, device: torch.device | str = "cpu") -> torch.Tensor:
        """Moving points (i, j, k, 3) of all voxels of a fixed `grid`."""
        points = grid.moved(self.matrix).points(device)
        if self.displacement is not None and self.grid is not None:
            turned = torch.tensordot(points.new_tensor(self.matrix[:3, :3]), self.displacement.to(points), 1)
            points += sample_on(turned, self.grid, grid).movedim(0, -1)
        return points

    def sampler_points(self, fixed: Grid, moving: Grid, device: torch.device | str = "cpu") -> torch.Tensor:
        """`points_of` the grid `fixed`, as `sample` takes them for an image on `moving`."""
        return replace(self, matrix=world_to_sampler(moving) @ self.matrix).points_of(fixed, device)

    def inverse_points(self, points: torch.Tensor, *, iterations: int = 30) -> torch.Tensor:
        """Fixed points (..., 3) of moving points (..., 3), by damped fixed-point iteration."""
        fixed = target = transform_points(np.linalg.inv(self.matrix), points)
        for _ in range(0 if self.displacement is None else iterations):
            fixed = torch.lerp(fixed, target - self._displacement_at(fixed), 0.5)
        return fixed

    def _displacement_at(self, points: torch.Tensor) -> torch.Tensor | float:
        if self.displacement is None or self.grid is None:
            return 0.0
        return sample_at(self.displacement.to(points), self.grid, points).movedim(0, -1)
