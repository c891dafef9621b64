"""Corrects the detector's pose from the projections themselves, by matching them to their own reprojection."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from cbctkit.geometry import Gantry, Trajectory
from cbctkit.images import Scan, smooth
from cbctkit.progress import shown_by, track
from cbctkit.projection import Projector
from cbctkit.solvers.field import default_grid
from cbctkit.solvers.primal_dual import minimize_tv
from cbctkit.solvers.problem import Problem
from cbctkit.solvers.setup import Setup

_LEVELS = (28, 56, 112)  # voxels along the side of a cube of the same volume
_ROUNDS = 7


@dataclass(frozen=True, eq=False)
class Calibration:
    """The corrected trajectory: each view's panel slid by `shifts_px` (views, 2: columns, rows), then turned."""

    trajectory: Trajectory
    shifts_px: np.ndarray
    tilt_deg: float

    @property
    def offset_px(self) -> np.ndarray:
        return self.shifts_px.mean(axis=0)

    @property
    def jitter_px(self) -> float:
        return float(np.sqrt(self.shifts_px.var(axis=0).mean()))


def calibrate(scan: Scan) -> Calibration:
    """Finds the detector's offset, its tilt in its own plane, and a shift for each view.

    Shifts that equal a movement of the whole object cannot be seen in the data and stay as they are given. An offset
    along the rotation axis is of that kind.
    """
    if Gantry(scan.trajectory).is_transposed:
        found = calibrate(Scan(scan.data.transpose(1, 2), scan.trajectory.transposed()))
        return Calibration(found.trajectory.transposed(), found.shifts_px[:, ::-1], -found.tilt_deg)
    field = default_grid(scan.trajectory)
    side_mm = math.prod(field.size_mm) ** (1 / 3)
    voxels_mm = sorted({max(side_mm / level, field.spacing_mm[0]) for level in _LEVELS}, reverse=True)
    trajectory, shifts_px, tilt_rad = scan.trajectory, np.zeros((len(scan), 2)), 0.0
    for voxel_mm in track(voxels_mm, "Calibrating"):
        with shown_by(None):
            problem = Setup.of(Scan(scan.data, trajectory), field.with_spacing(voxel_mm)).problem()
            shifts, tilt = _fit(problem)
        bins = np.floor_divide(trajectory.detector_shape, problem.trajectory.detector_shape)
        shifts_px, tilt_rad = shifts_px + shifts * bins[::-1], tilt_rad + tilt
        trajectory = _adjusted(scan.trajectory, shifts_px, tilt_rad)
    return Calibration(trajectory, shifts_px, math.degrees(tilt_rad))


def _fit(problem: Problem) -> tuple[np.ndarray, float]:
    nominal, shifts, tilt = problem.trajectory, np.zeros((len(problem.data), 2)), 0.0
    x = problem.zeros()
    for round_number in range(_ROUNDS):
        x = minimize_tv(problem, 3 if round_number else 8, strength=2.0, start=x)
        shift_steps, tilt_step = _gauss_newton(problem, Projector(problem.grid, problem.trajectory)(x))
        shifts = without_translation(shifts + shift_steps.clip(-1, 1), nominal)
        tilt += tilt_step
        problem = replace(problem, trajectory=_adjusted(nominal, shifts, tilt))
    return shifts, tilt


def _gauss_newton(problem: Problem, model: torch.Tensor) -> tuple[np.ndarray, float]:
    """The shifts (views, 2) in pixels and the common tilt that best turn `model` into the data."""

    def detail(images: torch.Tensor) -> torch.Tensor:  # scatter and shading must not count
        return smooth(images, (0, 0.7, 0.7)) - smooth(images, (0, 4, 4))

    measured, model = detail(problem.data), detail(model)
    down, across = torch.gradient((measured + model) / 2, dim=(1, 2))
    row, column = (torch.arange(count).to(model) - (count - 1) / 2 for count in model.shape[1:])
    aspect = float(np.divide(*problem.trajectory.pixel_mm))
    turning = down * column / aspect - across * row[:, None] * aspect
    terms = torch.stack([across, down, turning, measured - model], dim=1)[..., 2:-2, 2:-2].flatten(2)
    products = (terms @ terms.mT).double().cpu().numpy()
    damping = 1e-3 * products[:, :2, :2].trace(axis1=1, axis2=2).mean() + 1e-30
    per_view = np.linalg.solve(products[:, :2, :2] + damping * np.eye(2), products[:, :2, 2:])
    reduced = (products[:, 2:3, 2:] - products[:, 2:3, :2] @ per_view).sum(axis=0)[0]
    tilt = float(reduced[1] / max(reduced[0], 1e-30))
    return per_view[..., 1] - tilt * per_view[..., 0], tilt


def without_translation(shifts: np.ndarray, trajectory: Trajectory) -> np.ndarray:
    """`shifts` less what a movement of the object would cause. A sideways offset is kept."""
    matrices = trajectory.world_to_pixel
    center = matrices @ np.append(Gantry(trajectory).isocenter_mm, 1)
    depth = center[:, 2, None, None]
    motion = (matrices[:, :2, :3] - center[:, :2, None] / depth * matrices[:, 2:, :3]) / depth
    system = np.column_stack([motion.reshape(-1, 3), np.tile([1.0, 0.0], len(shifts))])
    return shifts - motion @ np.linalg.lstsq(system, shifts.ravel(), rcond=0.05)[0][:3]


def _adjusted(trajectory: Trajectory, shifts_px: np.ndarray, tilt_rad: float) -> Trajectory:
    vectors = trajectory.shifted(*shifts_px.T).vectors.copy()
    cosine, sine, aspect = math.cos(tilt_rad), math.sin(tilt_rad), np.divide(*trajectory.pixel_mm)
    vectors[:, 2:] = np.array([[cosine, sine / aspect], [-sine * aspect, cosine]]) @ vectors[:, 2:]
    return Trajectory(trajectory.detector_shape, vectors)
