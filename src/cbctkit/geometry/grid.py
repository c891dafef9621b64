"""A voxel lattice in the world."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from cbctkit.errors import InputError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # ITK's, DICOM's and RTK's world to ours; its own inverse


def transform_points(matrix: np.ndarray, points: torch.Tensor) -> torch.Tensor:
    """Apply a 4×4 affine to points (..., 3)."""
    affine = torch.tensor(matrix, dtype=points.dtype).to(points.device, non_blocking=True)
    with torch.autocast(points.device.type, enabled=False):
        moved = torch.addmm(affine[:3, 3:], affine[:3, :3], points.reshape(-1, 3).T)  # three long rows are fastest
    return moved.T.reshape(points.shape)


def checked_affine(matrix: ArrayLike, what: str) -> np.ndarray:
    """A read-only float64 copy of a finite, invertible 4×4 affine."""
    affine = np.array(np.asarray(matrix), dtype=np.float64)
    if affine.shape != (4, 4) or not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(f"{what} must be a finite, invertible 4×4 matrix, but is {affine.tolist()}.")
    affine.flags.writeable = False
    return affine


@dataclass(frozen=True, eq=False)
class Grid:
    """`shape` voxels; `voxel_to_world` (4×4) maps the array index (i, j, k) of a voxel to its centre (RAS, mm)."""

    shape: tuple[int, ...]
    voxel_to_world: np.ndarray

    def __post_init__(self) -> None:
        shape = tuple(int(count) for count in self.shape)
        if len(shape) != 3 or min(shape) < 1:
            raise InputError(f"A grid needs three positive voxel counts, but got {shape}.")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "voxel_to_world", checked_affine(self.voxel_to_world, "A grid's affine"))

    @classmethod
    def centered(cls, shape: ArrayLike, spacing_mm: ArrayLike, center_mm: ArrayLike = (0, 0, 0)) -> "Grid":
        """A grid along the RAS axes. `shape` and `spacing_mm` are one number or three."""
        counts, spacing = np.broadcast_to(shape, 3), _checked_spacing(spacing_mm)
        affine = np.diag([*spacing, 1.0])
        affine[:3, 3] = np.asarray(center_mm) - spacing * (counts - 1) / 2
        return cls(tuple(counts), affine)

    @property
    def world_to_voxel(self) -> np.ndarray:
        return np.linalg.inv(self.voxel_to_world)

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.voxel_to_world[:3, :3], axis=0)

    @property
    def size_mm(self) -> np.ndarray:
        """Length along each array axis, from outer face to outer face."""
        return self.spacing_mm * self.shape

    @property
    def center_mm(self) -> np.ndarray:
        return self.voxel_to_world[:3] @ np.append((np.array(self.shape) - 1) / 2, 1)

    @property
    def corners_mm(self) -> np.ndarray:
        """World positions (8, 3) of the centres of the corner voxels."""
        corners = np.array(list(itertools.product(*[(0, count - 1) for count in self.shape], [1])))
        return corners @ self.voxel_to_world[:3].T

    def points(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """World positions (i, j, k, 3) of all voxel centres, float32."""
        affine = torch.tensor(self.voxel_to_world[:3], dtype=torch.float32).to(device, non_blocking=True)
        i, j, k = (torch.arange(count, device=device) * affine[:, axis, None] for axis, count in enumerate(self.shape))
        return ((i[:, :, None] + j[:, None] + affine[:, 3:, None])[..., None] + k[:, None, None]).movedim(0, -1)

    def padding_to_hold(self, points_mm: np.ndarray, margin_voxels: ArrayLike = 0) -> np.ndarray:
        """The counts (2, 3) for `padded` that put world points (..., 3) a margin inside the outermost voxel centres.

        A hundredth of a voxel is let pass, so that rounding does not decide for points on the lattice.
        """
        indices = points_mm.reshape(-1, 3) @ self.world_to_voxel[:3, :3].T + self.world_to_voxel[:3, 3]
        overhang = np.array([-indices.min(axis=0), indices.max(axis=0) + 1 - self.shape])
        return np.ceil(np.add(overhang, margin_voxels) - 0.01)

    def matches(self, other: "Grid") -> bool:
        """Whether both hold the same voxels, to a hundredth of one."""
        tolerance_mm = 0.01 * self.spacing_mm.min()
        return self.shape == other.shape and np.allclose(self.corners_mm, other.corners_mm, rtol=0, atol=tolerance_mm)

    def resized(self, shape: ArrayLike) -> "Grid":
        """The same box, cut into `shape` voxels."""
        counts = np.broadcast_to(shape, 3)
        return self._recentered(counts, np.array(self.shape) / counts)

    def with_spacing(self, spacing_mm: ArrayLike) -> "Grid":
        """The same centre and axes, with enough voxels of `spacing_mm` to cover the box."""
        scale = _checked_spacing(spacing_mm) / self.spacing_mm
        return self._recentered(np.maximum(np.ceil(self.shape / scale - 1e-3), 1), scale)

    def padded(self, before: ArrayLike, after: ArrayLike) -> "Grid":
        """The same lattice with voxels added at each end of each axis; negative counts crop."""
        shift = np.eye(4)
        shift[:3, 3] = np.negative(before)
        return Grid(tuple(np.add(self.shape, before) + after), self.voxel_to_world @ shift)

    def permuted(self, order: Sequence[int]) -> "Grid":
        """The grid of `data.permute(order)`."""
        return Grid(tuple(self.shape[axis] for axis in order), self.voxel_to_world[:, [*order, 3]])

    def moved(self, world_to_world: np.ndarray) -> "Grid":
        """This grid carried along by a 4×4 affine."""
        return Grid(self.shape, world_to_world @ self.voxel_to_world)

    def _recentered(self, counts: np.ndarray, scale: np.ndarray) -> "Grid":
        new_to_old = Grid.centered(counts, scale, (np.array(self.shape) - 1) / 2)
        return new_to_old.moved(self.voxel_to_world)


def _checked_spacing(spacing_mm: ArrayLike) -> np.ndarray:
    spacing = np.broadcast_to(np.asarray(spacing_mm, dtype=np.float64), 3)
    if not (np.isfinite(spacing) & (spacing > 0)).all():
        raise InputError(f"A voxel size must be a positive number of mm, but got {spacing_mm!r}.")
    return spacing
