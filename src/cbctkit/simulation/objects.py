"""Endless procedural objects."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from cbctkit.geometry import Grid
from cbctkit.images import Volume
from cbctkit.simulation.shapes import ellipsoid_depth, inside, smooth_noise

_LINE_INTEGRAL = 2.0  # across the grid, for the main material


def random_object(grid: Grid, seed: int, device: torch.device | str = "cpu") -> Volume:
    """Joined and hollowed solids with inner volumes, in 1/mm, within the cylinder that the grid holds."""
    random = np.random.default_rng(seed)
    points, edge = _unit_points(grid, device), 2 / min(grid.shape)
    roughness = float(random.choice([0.0, 0.04])) * smooth_noise(grid.shape, random.integers(3, 12), random, device)
    solid = torch.zeros(grid.shape, device=device)
    for part in range(random.integers(2, 7)):
        radii = random.uniform(0.3, 0.7, 3) if part == 0 else np.exp(random.uniform(np.log(0.04), np.log(0.6), 3))
        depth = _random_solid(points, random.uniform(-0.4, 0.4, 3) * min(part + 0.3, 1), radii, random) + roughness
        if random.random() < 0.25:
            depth = torch.minimum(depth, random.uniform(0.04, 0.15) - depth)
        solid = torch.maximum(solid, inside(depth, edge))
    bounds = torch.minimum(ellipsoid_depth(points, 0, (0.95, 0.95, np.inf)), 0.95 - points[2].abs())
    return with_inner_volumes(solid * inside(bounds, edge), grid, random)


def with_inner_volumes(solid: torch.Tensor, grid: Grid, random: np.random.Generator) -> Volume:
    """Fills a solid (0 to 1) with one material, and puts a few volumes of other attenuation inside it."""
    points, edge = _unit_points(grid, solid.device), 2 / min(grid.shape)
    material = torch.ones_like(solid)
    places = points[:, ::2, ::2, ::2][:, solid[::2, ::2, ::2] > 0.5]
    for _ in range(random.integers(2, 9) if places.numel() else 0):
        center = places[:, random.integers(places.shape[1])].cpu().numpy()
        depth = _random_solid(points, center, np.exp(random.uniform(np.log(0.04), np.log(0.3), 3)), random)
        material.lerp_(material.new_tensor(random.uniform(0, 2)), inside(depth, edge))
    return Volume(solid * material * (_LINE_INTEGRAL / grid.size_mm.max()), grid, "1/mm")


def _unit_points(grid: Grid, device: torch.device | str) -> torch.Tensor:
    """Coordinates (3, i, j, k) that run from -1 to 1 across the grid."""
    return Grid.centered(grid.shape, 2 / np.array(grid.shape)).points(device).movedim(-1, 0).contiguous()


def _random_solid(
    points: torch.Tensor, center: np.ndarray, radii: np.ndarray, random: np.random.Generator
) -> torch.Tensor:
    """The depth inside a randomly turned ellipsoid, box or cylinder."""
    turn = Rotation.from_quat(random.normal(size=4)).as_matrix() if random.random() < 0.7 else np.eye(3)
    local = torch.tensordot(points.new_tensor(turn), points, 1) - points.new_tensor(turn @ center).view(3, 1, 1, 1)
    kind = random.integers(3)
    if kind == 0:
        return ellipsoid_depth(local, 0, radii)
    faces = points.new_tensor(radii).view(3, 1, 1, 1) - local.abs()
    if kind == 1:
        return faces.amin(dim=0)
    return torch.minimum(faces[2], ellipsoid_depth(local, 0, (*radii[:2], np.inf)))
