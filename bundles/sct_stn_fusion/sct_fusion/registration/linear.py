"""Rigid and affine registration by Gauss-Newton steps."""

from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import expm

from cbctkit.geometry import Alignment, transform_points
from sct_fusion.registration.level import Level
from sct_fusion.registration.search import distinct, search, stretches, turns

_LEVER_MM = 100.0  # turns and stretches are measured by what they do at this distance
_BONE_EMPHASIS = 50.0  # a rigid match is a match of the bones
_OVERSHOOT = 1.5  # reweighted steps fall short


def align(levels: list[Level], *, affine: bool = False) -> np.ndarray:
    """The rigid or affine 4×4 map from CBCT points to CT points. Many starts compete; fewer survive each level."""
    coarsest, coarse, fine = levels[:3]
    poses = [np.eye(4), *search(coarse, turns(), count=14)]
    if affine:
        starts = search(coarsest, stretches(), count=20, rough=True)
        poses += _best(coarse, [refine(coarsest, pose, affine=True, steps=30) for pose in starts], 5, 0.0)
    mild, strong = (0.0, 0.0) if affine else (_BONE_EMPHASIS / 10, _BONE_EMPHASIS)
    poses = [refine(coarse, pose, affine=affine, emphasis=mild, steps=25 if affine else 8) for pose in poses]
    poses = [refine(fine, pose, affine=affine, emphasis=strong, steps=5) for pose in _best(fine, poses, 3, strong)]
    # One vertebra is much like the next, so look along the spine again now that the rotation is known.
    best = _best(fine, poses, 1, strong)
    rivals = distinct(best + search(fine, [best[0][:3, :3]], count=3), fine.grid, 3, 10.0)[1:]
    best += [refine(fine, pose, affine=affine, emphasis=strong, steps=5) for pose in rivals]
    pose = refine(fine, _best(fine, best, 1, strong)[0], affine=affine, emphasis=strong, steps=40)
    return refine(replace(fine, is_exact=True), pose, affine=True) if affine else pose


def _best(level: Level, poses: list[np.ndarray], count: int, emphasis: float) -> list[np.ndarray]:
    poses = distinct(poses, level.grid, len(poses), 3.0)
    return sorted(poses, key=lambda pose: -level.similarity(Alignment(pose), emphasis))[:count]


def refine(
    level: Level, pose: np.ndarray, *, affine: bool = False, emphasis: float = 0.0, steps: int = 20
) -> np.ndarray:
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
        terms = level.linearize(Alignment(pose), emphasis)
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
