"""Solid objects from triangle meshes, closed or not."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

from cbctkit.errors import InputError
from cbctkit.geometry import Grid
from cbctkit.images import Volume, smooth
from cbctkit.simulation.objects import with_inner_volumes

MESH_SUFFIXES = (".glb", ".gltf", ".obj", ".off", ".ply", ".stl")
_SAMPLES_PER_VOXEL_FACE = 12
_MOST_SAMPLES = 4_000_000


def mesh_object(path: str | Path, grid: Grid, seed: int, device: torch.device | str = "cpu") -> Volume:
    """The mesh, randomly turned and scaled to fit the grid, with inner volumes of other attenuation, in 1/mm."""
    random = np.random.default_rng(seed)
    triangles = _read_triangles(Path(path)) @ Rotation.from_quat(random.normal(size=4)).as_matrix()
    triangles -= (triangles.min(axis=(0, 1)) + triangles.max(axis=(0, 1))) / 2
    reach = max(np.linalg.norm(triangles[..., :2], axis=-1).max(), np.abs(triangles[..., 2]).max())
    in_voxels = triangles * (0.45 * grid.size_mm.min() / reach) / grid.spacing_mm + (np.array(grid.shape) - 1) / 2
    return with_inner_volumes(voxelize(in_voxels, grid.shape, random, device), grid, random)


def voxelize(
    triangles: np.ndarray, shape: tuple[int, ...], random: np.random.Generator, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """The share of each voxel inside a surface of triangles (n, 3, 3), given in voxel coordinates.

    Inside means a winding number above one half (Jacobson et al.), which closes holes. A sheet that encloses
    nothing is kept, one voxel thick.
    """
    flux = _surface_flux(triangles, shape, random).to(device)
    padded = [count + count // 2 for count in shape]
    axes = [*map(torch.fft.fftfreq, padded[:2]), torch.fft.rfftfreq(padded[2])]
    frequencies = torch.stack(torch.meshgrid(*(axis.to(device) for axis in axes), indexing="ij"))
    divergence = (frequencies * torch.fft.rfftn(smooth(flux, 0.6), padded, dim=(1, 2, 3))).sum(dim=0)
    spectrum = 1j * divergence / (2 * torch.pi * (frequencies**2).sum(dim=0).clamp(min=1e-12))
    winding = torch.fft.irfftn(spectrum, padded)
    winding = (winding - winding.median())[: shape[0], : shape[1], : shape[2]].abs()
    solid = (2 * winding - 0.5).clamp(0, 1)
    far_from_solid = F.max_pool3d(solid[None], 5, 1, 2)[0] < 0.75
    return torch.maximum(solid, flux.norm(dim=0).clamp(max=1) * far_from_solid)


def _surface_flux(triangles: np.ndarray, shape: tuple[int, ...], random: np.random.Generator) -> torch.Tensor:
    """The surface's area times its normal, summed in each voxel: (3, i, j, k)."""
    edges = triangles[:, 1:] - triangles[:, :1]
    normals = np.cross(edges[:, 0], edges[:, 1]) / 2
    areas = np.linalg.norm(normals, axis=1)
    counts = np.ceil(areas * min(_SAMPLES_PER_VOXEL_FACE, _MOST_SAMPLES / areas.sum())).astype(int)
    owner = np.repeat(np.arange(len(triangles)), counts)
    # An additive recurrence covers each triangle more evenly than chance would.
    spots = (np.arange(len(owner))[:, None] * (0.7548776662, 0.5698402910) + random.random(2)) % 1
    spots = np.where(spots.sum(axis=1, keepdims=True) > 1, 1 - spots, spots)
    points = triangles[owner, 0] + np.einsum("ne,nec->nc", spots, edges[owner])
    voxels = np.ravel_multi_index(tuple(points.round().astype(int).T), shape, mode="clip")
    flux = [np.bincount(voxels, normal[owner] / counts[owner], np.prod(shape)) for normal in normals.T]
    return torch.tensor(np.stack(flux), dtype=torch.float32).reshape(3, *shape)


def _read_triangles(path: Path) -> np.ndarray:
    import trimesh

    try:
        mesh: Any = trimesh.load(path, force="mesh", process=False, skip_materials=True)
    except Exception as error:
        raise InputError(f"Cannot read the mesh {path}: {error}") from error
    if not getattr(mesh, "area", 0) > 0:
        raise InputError(f"The mesh {path} has no triangles with a finite area.")
    return np.array(mesh.triangles)
