"""Rigid and affine registration by Gauss-Newton steps."""

import numpy as np
import torch
from scipy.linalg import expm

from cbctkit.geometry import transform_points
from sct_fusion.registration.level import Level
from sct_fusion.registration.search import distinct, search

_LEVER_MM = 100.0  # turns and stretches are measured by what they do at this distance
_OVERSHOOT = 1.5  # reweighted steps fall short


def align(levels: list[Level], *, affine: bool = False) -> np.ndarray:
    """The rigid or affine 4×4 map from CBCT points to CT points. Many starts compete; fewer survive each level."""
    coarsest, coarse, fine = levels[:3]
    poses = [np.eye(4), *search(coarse, affine=False, count=10)]
    if affine:
        stretched = [refine(coarsest, pose, affine=True, steps=30) for pose in search(coarsest, affine=True, count=16)]
        poses += _best(coarse, stretched, 4)
    poses = _best(fine, [refine(coarse, pose, affine=affine, steps=25 if affine else 10) for pose in poses], 3)
    poses = _best(fine, [refine(fine, pose, affine=affine, bony=not affine, steps=6) for pose in poses], 1)
    return refine(fine, poses[0], affine=affine, bony=not affine, steps=40)


def _best(level: Level, poses: list[np.ndarray], count: int) -> list[np.ndarray]:
    points = level.grid.points(level.field.device)
    ranked = sorted(poses, key=lambda pose: -level.similarity(transform_points(pose, points), bony=True))
    return distinct(ranked, level.grid, count, 4.0)


def refine(level: Level, pose: np.ndarray, *, affine: bool = False, bony: bool = False, steps: int = 20) -> np.ndarray:
    """The nearest optimum to `pose`."""
    grid = level.grid
    points = grid.points(level.field.device)
    to_lever = np.diag([1 / _LEVER_MM] * 3 + [1.0])
    to_lever[:3, 3] = -grid.center_mm / _LEVER_MM
    levers = torch.nn.functional.pad(transform_points(to_lever, points[level.field]), (0, 1), value=1.0).T
    to_world = points.new_tensor(np.linalg.inv(grid.voxel_to_world[:3, :3] / grid.spacing_mm).T)
    basis = np.eye(12) if affine else _rigid_basis()
    inside = level.field.flatten().nonzero()[:, 0]
    for _ in range(steps):
        terms = level.linearize(transform_points(pose, points), bony=bony)
        root = terms.weight.flatten()[inside].sqrt()
        gradient = to_world @ terms.gradient.flatten(1)[:, inside] * root
        design = (gradient[:, None] * levers).flatten(0, 1)
        hessian = basis @ (design @ design.T).double().cpu().numpy() @ basis.T
        slope = basis @ (design @ (root * terms.residual.flatten()[inside])).double().cpu().numpy()
        damping = (1e-3 * np.trace(hessian) / len(basis) + 1e-9) * np.eye(len(basis))
        step_mm = _OVERSHOOT * np.linalg.solve(hessian + damping, slope)
        step_mm /= max(np.abs(step_mm).max() / grid.spacing_mm.max(), 1)
        pose = pose @ expm(np.vstack([(step_mm @ basis).reshape(3, 4) @ to_lever, np.zeros(4)]))
        if np.abs(step_mm).max() < 0.005 * grid.spacing_mm.max():
            break
    return pose


def _rigid_basis() -> np.ndarray:
    """Three turns and three shifts, as flattened 3×4 matrices."""
    basis = np.zeros((6, 3, 4))
    for axis in range(3):
        basis[axis, :, :3] = np.cross(np.eye(3), np.eye(3)[axis])
        basis[3 + axis, axis, 3] = 1
    return basis.reshape(6, 12)
