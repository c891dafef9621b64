"""The rotation that best explains a trajectory."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cbctkit.geometry.trajectory import Trajectory


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class Gantry:
    """Reads an axis, an isocentre, angles and a field of view from any trajectory. Lengths are in mm."""

    trajectory: Trajectory

    @cached_property
    def axis(self) -> np.ndarray:
        """The unit vector along which the viewing direction changes least."""
        normals, up = self.trajectory.normals, _unit(self.trajectory.row_steps[0])
        # The second term decides only where the views leave the axis open, as with two views or a straight line.
        spread = np.cov(normals.T, bias=True) - 1e-7 * np.outer(up, up)
        return np.linalg.eigh(spread)[1][:, 0]

    @cached_property
    def isocenter_mm(self) -> np.ndarray:
        """The point on the axis, half-way along the stretch that the detector's centre looks at."""
        sources, centers = self.trajectory.sources, self.trajectory.detector_centers
        sideways, middle = _unit(np.cross(self.axis, self.trajectory.normals)), (sources + centers).mean(axis=0) / 2
        # A point on the axis keeps one sideways offset in all views. Weak priors settle what small arcs leave open.
        system = np.column_stack([sideways, -np.ones(len(sources))])
        normal_matrix = system.T @ system / len(sources) + np.diag([1e-9, 1e-9, 1e-9, 1e-5])
        point = middle + np.linalg.solve(normal_matrix, system.T @ _dot(sideways, sources - middle) / len(sources))[:3]
        reach = _dot(point - sources, self.trajectory.normals) / self.trajectory.source_detector_mm
        heights = (sources + reach[:, None] * (centers - sources) - point) @ self.axis
        return point + self.axis * (heights.min() + heights.max()) / 2

    @cached_property
    def _outward(self) -> np.ndarray:
        offsets = self.trajectory.sources - self.isocenter_mm
        return offsets - np.outer(offsets @ self.axis, self.axis)

    @property
    def radii_mm(self) -> np.ndarray:
        """Distance (views,) of the source from the axis."""
        return np.linalg.norm(self._outward, axis=1)

    @cached_property
    def angles_rad(self) -> np.ndarray:
        """Angle (views,) of the source about the axis, right-handed, from 0 at the first view up to 2π."""
        first = _unit(self._outward[0])
        return np.arctan2(self._outward @ np.cross(self.axis, first), self._outward @ first) % (2 * np.pi)

    @cached_property
    def sideways(self) -> np.ndarray:
        """Unit vectors (views, 3) across the fan, towards positive fan angles."""
        return _unit(np.cross(self._outward, self.axis))

    @cached_property
    def aims(self) -> np.ndarray:
        """Unit vectors (views, 3) from the source towards the axis, as steep as the view."""
        normals = self.trajectory.normals
        return _unit(normals - _dot(normals, self.sideways)[:, None] * self.sideways)

    @property
    def is_transposed(self) -> bool:
        """Whether the fan spreads over the detector's rows, not its columns."""
        steps = _unit(self.trajectory.vectors[:, 2:])
        along_columns, along_rows = np.abs(_dot(steps, self.sideways[:, None])).mean(axis=0)
        return bool(along_rows > along_columns)

    def fan_angles_rad(self, columns: np.ndarray) -> np.ndarray:
        """Angles (views, columns) of the middle row's rays from the aim, right-handed about the axis."""
        pixels = np.stack(np.broadcast_arrays(columns, (self.trajectory.detector_shape[0] - 1) / 2, 1.0))
        rays = self.trajectory.pixel_to_ray @ pixels
        return np.arctan2((self.sideways[:, None] @ rays)[:, 0], (self.aims[:, None] @ rays)[:, 0])

    @property
    def fan_edges_rad(self) -> np.ndarray:
        """The fan angles of the outer edges of the first and the last column."""
        return np.median(self.fan_angles_rad(np.array([-0.5, self.trajectory.detector_shape[1] - 0.5])), axis=0)

    @property
    def depths_mm(self) -> np.ndarray:
        """Distance (views,) from the source to the isocentre, along the detector's normal."""
        return _dot(self.isocenter_mm - self.trajectory.sources, self.trajectory.normals)

    @property
    def pixel_mm(self) -> np.ndarray:
        """The (row, column) pitch as seen at the isocentre."""
        return self.trajectory.pixel_mm * np.median(np.abs(self.depths_mm) / self.trajectory.source_detector_mm)

    def corner_points(self, depth_mm: float = 0.0) -> np.ndarray:
        """Where the rays to the detector's four corners are, `depth_mm` behind the isocentre: (views, 4, 3)."""
        rows, columns = self.trajectory.detector_shape
        corners = np.array([[-0.5, columns - 0.5] * 2, [-0.5] * 2 + [rows - 0.5] * 2, [1] * 4])
        reach = (self.depths_mm + depth_mm) / self.trajectory.source_detector_mm
        rays = np.swapaxes(self.trajectory.pixel_to_ray @ corners, 1, 2)
        return self.trajectory.sources[:, None] + reach[:, None, None] * rays

    @property
    def field_radius_mm(self) -> float:
        """How far from the axis the wider side of the fan reaches."""
        across = np.abs(_dot(self.corner_points() - self.isocenter_mm, self.sideways[:, None])).max(axis=1)
        return float(np.median(across * self.depths_mm / np.hypot(across, self.depths_mm)))

    @property
    def field_height_mm(self) -> float:
        """The stretch of the axis that is in view."""
        return float(np.ptp((self.corner_points() - self.isocenter_mm) @ self.axis))
