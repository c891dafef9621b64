"""Named orbits. All turn about the world's z axis (the patient's long axis) and are centred on the origin."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from cbctkit.errors import InputError, require_choice
from cbctkit.geometry.trajectory import Trajectory


@dataclass(frozen=True)
class Scanner:
    """A source and a centred flat detector of (rows, columns) square pixels."""

    detector_shape: tuple[int, ...] = (192, 256)
    pixel_mm: float = 2.4
    source_isocenter_mm: float = 1000.0
    source_detector_mm: float = 1500.0

    @property
    def field_mm(self) -> np.ndarray:
        """(height, width) of the detector's shadow at the isocentre."""
        return np.array(self.detector_shape) * self.pixel_mm * self.source_isocenter_mm / self.source_detector_mm

    @property
    def fan_deg(self) -> float:
        return float(2 * np.degrees(np.arctan(self.field_mm[1] / 2 / self.source_isocenter_mm)))

    def at(self, azimuth_deg: ArrayLike, elevation_deg: ArrayLike = 0.0, height_mm: ArrayLike = 0.0) -> Trajectory:
        """Views aimed at (0, 0, height). At azimuth 0 the source is on +y; a positive elevation lifts it to +z."""
        azimuth, elevation, height = np.broadcast_arrays(np.atleast_1d(azimuth_deg), elevation_deg, height_mm)
        poses = np.tile(np.eye(4), (len(azimuth), 1, 1))
        poses[:, :3, :3] = Rotation.from_euler("ZX", np.stack([azimuth, elevation], axis=1), degrees=True).as_matrix()
        poses[:, 2, 3] = height
        source = [0, self.source_isocenter_mm, 0]
        detector = [0, self.source_isocenter_mm - self.source_detector_mm, 0]
        view = [source, detector, [-self.pixel_mm, 0, 0], [0, 0, self.pixel_mm]]
        return Trajectory(self.detector_shape, np.tile(view, (len(azimuth), 1, 1))).moved(poses)


def circle(scanner: Scanner, views: int) -> Trajectory:
    return scanner.at(_turn(views))


def limited_arc(scanner: Scanner, views: int, *, arc_deg: float = 130.0) -> Trajectory:
    return scanner.at(np.linspace(-arc_deg / 2, arc_deg / 2, views))


def short_scan(scanner: Scanner, views: int) -> Trajectory:
    """Half a turn plus the fan angle."""
    return limited_arc(scanner, views, arc_deg=180 + scanner.fan_deg)


def offset_detector(scanner: Scanner, views: int, *, offset: float = 0.35) -> Trajectory:
    """A circle with the panel slid sideways by `offset` of its width (half-fan)."""
    return circle(scanner, views).shifted(columns=offset * scanner.detector_shape[1])


def helix(scanner: Scanner, views: int, *, turns: float = 2.0, pitch: float = 0.25) -> Trajectory:
    """`pitch` is the feed per turn over the field's height."""
    feed_mm = np.linspace(-0.5, 0.5, views) * turns * pitch * scanner.field_mm[0]
    return scanner.at(turns * _turn(views), height_mm=feed_mm)


def wobble(scanner: Scanner, views: int, *, amplitude_deg: float = 15.0, periods: int = 3) -> Trajectory:
    """A circle whose elevation follows a sine."""
    return scanner.at(_turn(views), amplitude_deg * np.sin(periods * np.radians(_turn(views))))


def saddle(scanner: Scanner, views: int, *, amplitude_deg: float = 20.0) -> Trajectory:
    return scanner.at(_turn(views), amplitude_deg * np.cos(2 * np.radians(_turn(views))))


def tilted_circle(scanner: Scanner, views: int, *, tilt_deg: float = 20.0) -> Trajectory:
    tilt = np.eye(4)
    tilt[:3, :3] = Rotation.from_euler("x", tilt_deg, degrees=True).as_matrix()
    return circle(scanner, views).moved(tilt)


def dual_circle(scanner: Scanner, views: int, *, tilt_deg: float = 20.0) -> Trajectory:
    """Two circles, tilted in opposite directions."""
    first = tilted_circle(scanner, views - views // 2, tilt_deg=tilt_deg)
    return _joined(first, tilted_circle(scanner, views // 2, tilt_deg=-tilt_deg))


def circle_plus_line(scanner: Scanner, views: int) -> Trajectory:
    """A circle, then a fifth of the views along a line as long as the field is high."""
    line_views = max(views // 5, 1)
    heights_mm = np.linspace(-0.5, 0.5, line_views) * scanner.field_mm[0]
    return _joined(circle(scanner, views - line_views), scanner.at(0.0, height_mm=heights_mm))


def shifted_circle(scanner: Scanner, views: int, *, radius_ratio: float = 160 / 150) -> Trajectory:
    """Two half circles of different radii, with a step along the axis between them, at 0° and 180° (Blum et al.).

    With a source 150 mm from the isocentre this is the paper's orbit: radii of 150 and 160 mm and a 20 mm step, whose
    direction the paper leaves open. The step is at most a fifth of the field's height, so the halves overlap.
    """
    radius_mm, second_half = scanner.source_isocenter_mm, _turn(views) >= 180
    step_mm = min(20 / 150 * radius_mm, scanner.field_mm[0] / 5)
    trajectory = scanner.at(_turn(views), height_mm=(second_half - 0.5) * step_mm)
    vectors = trajectory.vectors.copy()
    vectors[second_half, :2] -= (radius_ratio - 1) * radius_mm * trajectory.normals[second_half, None]
    return Trajectory(scanner.detector_shape, vectors)


ORBITS: dict[str, Callable[..., Trajectory]] = {
    "circle": circle,
    "short-scan": short_scan,
    "offset-detector": offset_detector,
    "helix": helix,
    "wobble": wobble,
    "saddle": saddle,
    "tilted-circle": tilted_circle,
    "dual-circle": dual_circle,
    "circle-plus-line": circle_plus_line,
    "limited-arc": limited_arc,
    "shifted-circle": shifted_circle,
}


def make_orbit(name: str, scanner: Scanner, views: int, **options: float) -> Trajectory:
    """The orbit called `name` in `ORBITS`; `options` go to its function."""
    require_choice("orbit", name, ORBITS)
    if views < 2:
        raise InputError(f"An orbit needs at least 2 views, but got {views}.")
    return ORBITS[name](scanner, views, **options)


def _turn(views: int) -> np.ndarray:
    return np.linspace(0, 360, views, endpoint=False)


def _joined(first: Trajectory, second: Trajectory) -> Trajectory:
    return Trajectory(first.detector_shape, np.concatenate([first.vectors, second.vectors]))
