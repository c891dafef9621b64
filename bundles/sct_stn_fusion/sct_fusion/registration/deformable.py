"""Smooth deformation by Gauss-Newton steps on a lattice of control points."""

import numpy as np
import torch

from cbctkit.geometry import Alignment, Grid
from cbctkit.images import enlarged, reduced, second_difference, smooth
from sct_fusion.filters import grown
from sct_fusion.registration.level import Level, Linearization, coarsened

# For each level: spacing of the control points (mm), Gauss-Newton steps, and weight of the squared strain.
_SCHEDULE = ((16.0, 6, 0.3), (12.0, 8, 0.36), (10.0, 8, 0.36), (8.0, 3, 0.36))
_BENDING_MM = 10.0  # below this length, bending costs more than strain
_BREATHING_RELIEF = 0.95  # the share of its strain that a shift of all organs along the body is spared
_ORGAN_STIFFNESS = 0.2  # against the body wall and bones, since a stomach or bowel fills and empties
_USUAL_VOXEL_MM = 2.3
_SOLVER_STEPS = 25
_OVERSHOOT = 1.5
_MIN_JACOBIAN = 0.2


def deform(levels: list[Level], matrix: np.ndarray, stiffness: float = 1.0) -> Alignment:
    """`matrix` with a deformation that does not fold. `levels` may lack the finest ones."""
    device = levels[0].field.device
    displacement = torch.zeros(3, 1, 1, 1, device=device)  # mm along the grid's axes
    stiffness *= max(levels[0].voxel_mm / _USUAL_VOXEL_MM, 1) ** 2  # fewer voxels are less evidence
    mobile = levels[min(1, len(levels) - 1)].mobile(matrix)
    for level, (spacing_mm, steps, strain_weight) in zip(levels, _SCHEDULE, strict=False):
        controls = coarsened(level.grid, spacing_mm)
        axes = displacement.new_tensor(controls.voxel_to_world[:3, :3] / controls.spacing_mm)
        displacement = enlarged(displacement, controls.shape)
        organs = enlarged(mobile, controls.shape)
        breathing = axes[2, :, None, None, None] * organs
        firmness = stiffness * strain_weight * (1 - (1 - _ORGAN_STIFFNESS) * organs)
        for step in range(steps):
            alignment = Alignment(matrix, torch.tensordot(axes, displacement, 1), controls)
            if step % 3 == 0:
                unchanged = level.unchanged(level.warped(level.ct.data[None], alignment)[0][0])
            terms = level.linearize(alignment)
            terms.weight.mul_(unchanged)
            displacement = displacement + _step(terms, displacement, controls, firmness, breathing)
        displacement = _unfolded(displacement, controls)
    return Alignment(matrix, torch.tensordot(axes, displacement, 1), controls)


def jacobian(displacement: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Volume ratio (i, j, k) of x + displacement(x), for a displacement (3, i, j, k) in RAS mm."""
    in_voxels = torch.tensordot(displacement.new_tensor(grid.world_to_voxel[:3, :3]), displacement, 1)
    return _determinant(list(torch.gradient(in_voxels, dim=(1, 2, 3))))


def _step(
    terms: Linearization, displacement: torch.Tensor, controls: Grid, stiffness: torch.Tensor, breathing: torch.Tensor
) -> torch.Tensor:
    """The update that minimises the linearised mismatch plus the strain, by preconditioned conjugate gradients.

    `stiffness` (i, j, k) weighs the strain at each control point.
    """
    weighted = terms.weight * terms.gradient
    products = {
        (a, b): reduced(weighted[a] * terms.gradient[b], controls.shape) for a in range(3) for b in range(a + 1)
    }
    hessian = torch.stack([torch.stack([products[max(a, b), min(a, b)] for b in range(3)]) for a in range(3)])
    hessian /= _OVERSHOOT
    springs = (1 / controls.spacing_mm**2).tolist()
    damping = 0.02 * stiffness * float(np.mean(springs))
    uneven = second_difference(stiffness, springs)

    def elastic_force(field: torch.Tensor) -> torch.Tensor:
        # Bending, less div(s grad u), which is (Δ(s u) + s Δu - u Δs) / 2.
        curvature = stiffness * second_difference(field, springs)
        outer = second_difference(_BENDING_MM**2 * curvature - stiffness * field / 2, springs)
        return outer - (curvature - uneven * field) / 2

    against_breathing = elastic_force(breathing)
    relief = _BREATHING_RELIEF * against_breathing / ((against_breathing * breathing).sum() + 1e-9)

    def strain_force(field: torch.Tensor) -> torch.Tensor:
        return elastic_force(field) - relief * (against_breathing * field).sum()

    spring = 2 * sum(springs)
    diagonal = torch.einsum("aaijk->aijk", hessian) + stiffness * spring * (1 + 7 / 6 * _BENDING_MM**2 * spring)
    remainder = reduced(weighted * terms.residual, controls.shape) - strain_force(displacement)
    step, direction = torch.zeros_like(displacement), remainder / diagonal
    progress = (remainder * direction).sum()
    for _ in range(_SOLVER_STEPS):
        response = (hessian * direction).sum(dim=1) + strain_force(direction) + damping * direction
        length = progress / ((direction * response).sum() + 1e-20)
        step += length * direction
        remainder -= length * response
        scaled = remainder / diagonal
        previous, progress = progress, (remainder * scaled).sum()
        direction = scaled + progress / (previous + 1e-20) * direction
    return step


def _unfolded(displacement: torch.Tensor, controls: Grid) -> torch.Tensor:
    """Relax the displacement round every cell that it squeezes too much, until there is none."""
    spacing = displacement.new_tensor(controls.spacing_mm)[:, None, None, None]
    while (squeezed := _lowest_jacobian(displacement / spacing) < _MIN_JACOBIAN).any():
        share = smooth(grown(squeezed).float(), 1.0)
        displacement = torch.lerp(displacement, 0.98 * smooth(displacement, 1.0), share)
    return displacement


def _lowest_jacobian(in_voxels: torch.Tensor) -> torch.Tensor:
    """At each control point, the least volume ratio at the corners of the eight cells that meet there."""
    sides = []
    for axis in (1, 2, 3):
        edges = in_voxels.diff(dim=axis)
        flat = torch.zeros_like(edges.narrow(axis, 0, 1))
        sides.append((torch.cat([flat, edges], axis), torch.cat([edges, flat], axis)))
    return torch.stack([_determinant([i, j, k]) for i in sides[0] for j in sides[1] for k in sides[2]]).amin(dim=0)


def _determinant(derivatives: list[torch.Tensor]) -> torch.Tensor:
    identity = torch.eye(3, device=derivatives[0].device)[:, :, None, None, None]
    i, j, k = (derivative + unit for derivative, unit in zip(derivatives, identity, strict=True))
    return (i * torch.linalg.cross(j, k, dim=0)).sum(dim=0)
