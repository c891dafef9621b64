"""The X-ray transform between a grid and a trajectory."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch

from cbctkit.errors import InputError, require_choice
from cbctkit.geometry import Grid, Trajectory
from cbctkit.projection.operators import to_detector, to_volume
from cbctkit.projection.tables import ray_table, voxel_table

BACKENDS = {"native": "joseph", "parallelproj": "parallelproj"}


class Projector:
    """Maps volumes (..., i, j, k) to projections (..., views, rows, columns) and back, in float32, differentiably.

    Given one trajectory per sample, the first axis is the batch. The tensor's device picks the kernel. Rays start at
    the source and do not end at the detector, so a virtual detector through the isocentre works. `backend` chooses
    who computes `forward` and `adjoint`.
    """

    def __init__(self, grid: Grid, trajectory: Trajectory | Sequence[Trajectory], backend: str = "native") -> None:
        require_choice("back end", backend, BACKENDS)
        self.grid = grid
        self._model = BACKENDS[backend]
        self._per_sample = not isinstance(trajectory, Trajectory)
        self._trajectories = [trajectory] if isinstance(trajectory, Trajectory) else list(trajectory)
        shapes = {each.shape for each in self._trajectories}
        if len(shapes) != 1:
            raise InputError(f"The trajectories of a batch need one (views, rows, columns), but have {sorted(shapes)}.")
        self.scan_shape = shapes.pop()

    def forward(self, volume: torch.Tensor) -> torch.Tensor:
        """Line integrals by Joseph's method, in the volume's unit times mm."""
        return self._apply(to_detector, volume, self.grid.shape, self.scan_shape, self._rays, self._model)

    __call__ = forward

    def adjoint(self, projections: torch.Tensor) -> torch.Tensor:
        """The exact transpose of `forward`."""
        return self._apply(to_volume, projections, self.scan_shape, self.grid.shape, self._rays, self._model)

    def backproject(self, projections: torch.Tensor) -> torch.Tensor:
        """FDK's back-projection: each voxel sums the views at its shadow, weighted by its squared magnification."""
        return self._apply(to_volume, projections, self.scan_shape, self.grid.shape, self._matrices, "voxel_driven")

    @cached_property
    def _rays(self) -> torch.Tensor:
        return torch.from_numpy(np.stack([ray_table(self.grid, each) for each in self._trajectories]))

    @cached_property
    def _matrices(self) -> torch.Tensor:
        return torch.from_numpy(np.stack([voxel_table(self.grid, each) for each in self._trajectories]))

    def _apply(
        self,
        operator: Callable[..., torch.Tensor],
        data: torch.Tensor,
        expected: tuple[int, ...],
        shape: tuple[int, ...],
        tables: torch.Tensor,
        model: str,
    ) -> torch.Tensor:
        batch = (len(tables),) if self._per_sample else ()
        if data.shape[-3:] != expected or data.shape[:-3][: len(batch)] != batch:
            wanted = ", ".join(map(str, [*batch, "...", *expected]))
            raise InputError(f"The projector expects a tensor of shape ({wanted}), but got {tuple(data.shape)}.")
        result = operator(data.float().reshape(len(tables), -1, *expected), tables, shape, model)
        return result.reshape(*data.shape[:-3], *shape)
