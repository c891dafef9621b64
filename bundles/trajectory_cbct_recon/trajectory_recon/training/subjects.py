"""Random patients and things to scan, in 1/mm, on a grid twice as fine as the one to reconstruct."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from cbctkit.geometry import Alignment, Grid
from cbctkit.images import WATER_PER_MM, Volume, resample
from cbctkit.simulation import mesh_object, random_object
from cbctkit.simulation.shapes import ellipsoid_depth, inside, log_uniform, smooth_noise
from trajectory_recon.training.couches import on_another_couch


def patient(ct: Volume, voxels: int, random: np.random.Generator) -> Volume:
    """A stretch of `ct` that gives about `voxels`: turned, bent and recoloured, so that a few CTs make many."""
    if random.random() < 0.65:
        ct = on_another_couch(ct, random)
    size_mm = np.abs(ct.grid.voxel_to_world[:3, :3]) @ ct.grid.shape
    is_slab = random.random() < 0.2
    width = voxels ** (1 / 3) * (random.uniform(1.9, 3) if is_slab else log_uniform(random, 0.9, 1.9))
    voxel_mm = max(size_mm[0] / width * (random.uniform(0.45, 1) if random.random() < 0.2 else 1), 1.4)
    spacing_mm = voxel_mm * np.array([1, 1, log_uniform(random, 0.8, 2.4) if random.random() < 0.25 else 1])
    across = np.minimum(size_mm[:2] / voxel_mm, (width, width * random.uniform(0.75, 1))).round()
    height = min(max(voxels // across.prod(), round(voxels ** (1 / 3) / 4)), size_mm[2] // spacing_mm[2])
    grid = Grid.centered(2 * np.maximum([*across, height], 8), spacing_mm / 2)
    slack_mm = np.maximum(size_mm - grid.size_mm, 0)
    crookedness = float(random.choice([0.1, 1]))  # real couches are level and straight
    pose = rotation("zxy", (random.normal(0, (15, 3, 3)) * crookedness).tolist())
    pose[:3, :2] *= random.uniform(0.92, 1.12, 2) * (int(random.choice([-1, 1])), 1)
    pose[:3, 2] *= random.uniform(0.8, 1.2)
    pose[:3, 3] = ct.grid.center_mm + slack_mm * random.uniform(-0.5, 0.5, 3) * (0.7, 0.7, 1)
    knots = grid.resized((12, 12, 6))
    bend = torch.stack([smooth_noise(knots.shape, (3, 3, 1), random, ct.data.device) for _ in range(3)])
    bend = bend.mean(dim=-1, keepdim=True).lerp(bend, crookedness)
    data = resample(ct, grid, Alignment(pose, random.uniform(0, 9) * bend, knots)).data / WATER_PER_MM
    if slack_mm[0] > 10:
        points = grid.points(data.device).movedim(-1, 0)[..., :1]
        outline = ellipsoid_depth(points, 0, (*0.48 * grid.size_mm[:2], np.inf), 2.3)
        data *= inside(outline, voxel_mm * random.uniform(0.5, 1.5))
    data = _with_spots(_recoloured(data, random), random)
    return Volume(_shaded(data, random) * WATER_PER_MM * random.uniform(0.85, 1.15), grid, "1/mm")


def thing(meshes: Sequence[Path], voxels: int, random: np.random.Generator, device: torch.device) -> Volume:
    """One of `meshes` or a procedural object of up to twice `voxels`. Some are porous, as seeds and bones are."""
    grid = Grid.centered(2 * round(voxels ** (1 / 3) * random.uniform(0.35, 1.25)), 0.5)
    seed = int(random.integers(2**31))
    if meshes and random.random() < 0.4:
        volume = mesh_object(meshes[seed % len(meshes)], grid, seed, device)
    else:
        volume = random_object(grid, seed, device)
    data = volume.data
    for _ in range(random.choice([0, 0, 1, 2])):
        knots = random.integers(4, 13)
        depth = random.uniform(0.15, 0.9) - smooth_noise(grid.shape, knots, random, device).abs()
        walls = inside(depth, 3 * knots / grid.shape[0] * random.uniform(0.5, 1.5))
        data = data * torch.lerp(data.new_tensor(random.choice([0, random.random()])), data.new_tensor(1), walls)
    scale = max(float(data.max()), 1e-6) / 1.5
    if random.random() < 0.4:
        data = _with_spots(data, random)
    return volume.with_data(_shaded(data / scale, random) * scale * log_uniform(random, 0.5, 3))


def rotation(axes: str, angles_deg: Sequence[float]) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler(axes, angles_deg, degrees=True).as_matrix()
    return matrix


def _recoloured(density: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Other contrasts in soft tissue and in bone, as other energies and contrast agents give."""
    soft, bone = log_uniform(random, 0.75, 1.35) - 1, log_uniform(random, 0.7, 1.4) - 1
    return density + soft * (density - 1).clamp(-0.15, 0.15) * density.clamp(max=1) + bone * (density - 1.15).relu()


def _with_spots(density: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Adds faint lesions so that the network learns to keep them, and now and then metal."""
    metal_spots = random.integers(1, 9) if random.random() < 0.2 else 0
    for spot in range(metal_spots + random.integers(40)):
        radii = log_uniform(random, 2, 7) * random.uniform(0.8, 1.2, 3)
        if spot < metal_spots and random.random() < 0.4:  # a rod or a plate
            radii[random.integers(3, size=2)] = random.uniform(7, 16, 2)
        sides = np.ceil(2 * radii + 2).astype(int)
        corner = random.integers(np.maximum(density.shape - sides, 1))
        box = density[tuple(map(slice, corner, corner + sides))]
        ball = inside(ellipsoid_depth(Grid.centered(box.shape, 1).points(box.device).movedim(-1, 0), 0, radii), 1)
        faint = random.choice([-1, 1, 1]) * random.uniform(0.04, 0.25)
        box *= 1 + ball * (log_uniform(random, 2, 50) if spot < metal_spots else faint)
    return density


def _shaded(density: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Now and then, the shading and the haze in air that scatter and a wrong air level leave in real scans."""
    if random.random() < 0.25:
        density = density * (1 + random.uniform(0, 0.08) * smooth_noise(density.shape, 2, random, density.device))
    if random.random() < 0.2:
        haze = (1 + 0.5 * smooth_noise(density.shape, 2, random, density.device)).relu()
        density = density + log_uniform(random, 0.003, 0.04) * haze
    return density
