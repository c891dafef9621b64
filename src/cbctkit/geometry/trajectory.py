"""The pose of the source and of a flat detector in every view."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from cbctkit.errors import InputError


@dataclass(frozen=True, eq=False)
class Trajectory:
    """`detector_shape` is (rows, columns). `vectors` is (views, 4, 3), RAS mm, and holds for each view:

    the source, the detector's centre, the step to the next column, and the step to the next row.
    """

    detector_shape: tuple[int, ...]
    vectors: np.ndarray

    def __post_init__(self) -> None:
        shape = tuple(int(count) for count in self.detector_shape)
        vectors = np.array(np.asarray(self.vectors), dtype=np.float64)
        if len(shape) != 2 or min(shape) < 1:
            raise InputError(f"A detector needs positive counts of rows and columns, but got {shape}.")
        if vectors.shape[1:] != (4, 3) or len(vectors) == 0:
            raise InputError(f"A trajectory needs vectors of shape (views, 4, 3), but got {vectors.shape}.")
        if not np.isfinite(vectors).all():
            view = np.argwhere(~np.isfinite(vectors))[0, 0]
            raise InputError(f"The geometry of view {view} holds NaN or infinity.")
        frames = np.stack([vectors[:, 1] - vectors[:, 0], vectors[:, 2], vectors[:, 3]], axis=1)
        flat = np.abs(np.linalg.det(frames)) <= 1e-9 * np.linalg.norm(frames, axis=2).prod(axis=1)
        if flat.any():
            raise InputError(f"In view {flat.argmax()} the detector has no area, or the source lies in its plane.")
        vectors.flags.writeable = False
        object.__setattr__(self, "detector_shape", shape)
        object.__setattr__(self, "vectors", vectors)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, views: slice | np.ndarray | list[int]) -> "Trajectory":
        return Trajectory(self.detector_shape, self.vectors[views])

    @property
    def shape(self) -> tuple[int, ...]:
        """(views, rows, columns) of a scan along this trajectory."""
        return (len(self), *self.detector_shape)

    @property
    def sources(self) -> np.ndarray:
        return self.vectors[:, 0]

    @property
    def detector_centers(self) -> np.ndarray:
        return self.vectors[:, 1]

    @property
    def column_steps(self) -> np.ndarray:
        return self.vectors[:, 2]

    @property
    def row_steps(self) -> np.ndarray:
        return self.vectors[:, 3]

    @property
    def pixel_mm(self) -> np.ndarray:
        """Median (row, column) pitch."""
        return np.median(np.linalg.norm(self.vectors[:, :1:-1], axis=2), axis=0)

    @cached_property
    def normals(self) -> np.ndarray:
        """Unit normals (views, 3) of the detector, pointing away from the source."""
        normals = np.cross(self.column_steps, self.row_steps)
        normals *= np.sign((normals * (self.detector_centers - self.sources)).sum(axis=1, keepdims=True))
        return normals / np.linalg.norm(normals, axis=1, keepdims=True)

    @property
    def source_detector_mm(self) -> np.ndarray:
        """Distance (views,) from the source to the detector's plane."""
        return ((self.detector_centers - self.sources) * self.normals).sum(axis=1)

    @property
    def pixel_to_ray(self) -> np.ndarray:
        """Matrices (views, 3, 3) from (column, row, 1) to the vector from the source to that pixel's centre."""
        rows, columns = self.detector_shape
        first_pixel = self.detector_centers - (columns - 1) / 2 * self.column_steps - (rows - 1) / 2 * self.row_steps
        return np.stack([self.column_steps, self.row_steps, first_pixel - self.sources], axis=2)

    @property
    def world_to_pixel(self) -> np.ndarray:
        """Matrices (views, 3, 4) from (x, y, z, 1) to w·(column, row, 1); w is 0 at the source, 1 on the detector."""
        ray_to_pixel = np.linalg.inv(self.pixel_to_ray)
        return np.concatenate([ray_to_pixel, -ray_to_pixel @ self.sources[:, :, None]], axis=2)

    def moved(self, world_to_world: np.ndarray) -> "Trajectory":
        """The scanner carried along by one 4×4 affine, or by one per view."""
        vectors = self.vectors @ np.swapaxes(world_to_world[..., :3, :3], -1, -2)
        vectors[:, :2] += world_to_world[..., None, :3, 3]
        return Trajectory(self.detector_shape, vectors)

    def resized(self, detector_shape: tuple[int, ...]) -> "Trajectory":
        """The same panel, cut into other pixels."""
        vectors = self.vectors.copy()
        vectors[:, 2:] *= np.divide(self.detector_shape, detector_shape)[::-1, None]
        return Trajectory(detector_shape, vectors)

    def binned(self, rows: int, columns: int) -> "Trajectory":
        """Blocks of pixels as one, without the last rows and columns that do not fill a block."""
        blocks, (spare_rows, spare_columns) = np.divmod(self.detector_shape, (rows, columns))
        return self.padded((0, -spare_rows), (0, -spare_columns)).resized(tuple(blocks.tolist()))

    def shifted(self, columns: ArrayLike = 0, rows: ArrayLike = 0) -> "Trajectory":
        """The panel slid in its own plane, by a number of pixels for all views or for each."""
        vectors = self.vectors.copy()
        vectors[:, 1] += np.reshape(columns, (-1, 1)) * self.column_steps + np.reshape(rows, (-1, 1)) * self.row_steps
        return Trajectory(self.detector_shape, vectors)

    def padded(self, rows: tuple[int, int] = (0, 0), columns: tuple[int, int] = (0, 0)) -> "Trajectory":
        """The panel with (before, after) rows and columns added; negative counts crop."""
        shifted = self.shifted((columns[1] - columns[0]) / 2, (rows[1] - rows[0]) / 2)
        return Trajectory(tuple(np.add(self.detector_shape, (sum(rows), sum(columns)))), shifted.vectors)

    def transposed(self) -> "Trajectory":
        """The same rays, with rows and columns exchanged."""
        return Trajectory(self.detector_shape[::-1], self.vectors[:, [0, 1, 3, 2]])
