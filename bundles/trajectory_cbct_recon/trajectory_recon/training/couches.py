"""Random couches. A CT has only one, alike in all slices, yet its thin walls are the hardest thing in a sparse scan."""

import numpy as np
import torch

from cbctkit.images import WATER_PER_MM, Volume, resample, smooth
from cbctkit.simulation.shapes import inside, log_uniform

_THINNEST_BODY_MM = 5.0


def on_another_couch(ct: Volume, random: np.random.Generator) -> Volume:
    """`ct` (1/mm) with all that lies behind the patient replaced."""
    upwards = ct.grid.voxel_to_world[1, :3] / ct.grid.spacing_mm
    room = (random.uniform(0, 50) * upwards / ct.grid.spacing_mm).round()
    ct = resample(ct, ct.grid.padded(np.maximum(room, 0), np.maximum(-room, 0)))
    sigma_voxels = _THINNEST_BODY_MM / ct.grid.spacing_mm
    core = smooth((ct.data > 0.5 * WATER_PER_MM).float(), sigma_voxels) > 0.8
    if not core.any():
        return ct
    across, up, _ = ct.grid.points(ct.data.device).unbind(-1)
    body = smooth(core.float(), sigma_voxels) > 0.04
    patient = ct.data * (up >= torch.where(body, up, torch.inf).amin(int(np.abs(upwards).argmax()), keepdim=True))
    across = across - across[core].mean() - random.normal(0, 10)
    curvature = 0 if random.random() < 0.2 else 1 / log_uniform(random, 250, 1000)
    height = up - curvature * across.square() / 2
    depth = height[core].min() - _THINNEST_BODY_MM - height
    long_axis = int(np.abs(ct.grid.voxel_to_world[2, :3]).argmax())
    side, depth = (each.narrow(long_axis, 0, 1) for each in (across.abs(), depth))
    couch = _couch(side, depth, curvature, random) * WATER_PER_MM
    return ct.with_data(torch.maximum(patient, couch * (patient < 0.3 * WATER_PER_MM)))


def _couch(side: torch.Tensor, depth: torch.Tensor, curvature: float, random: np.random.Generator) -> torch.Tensor:
    """Density relative to water of a mattress on a shell, at points `side` mm off centre and `depth` below the back."""
    half_mm, mattress_mm = random.uniform(150, 270), random.uniform(3, 30)
    mattress = torch.minimum(torch.minimum(depth, mattress_mm - depth), half_mm * random.uniform(0.9, 1.1) - side)
    density = _hollow(mattress, log_uniform(random, 0.08, 0.6), random)

    depth = depth - mattress_mm
    thickness_mm, edge_mm = random.uniform(20, 85), random.uniform(4, 14)
    flat_depth = depth - curvature * side.square() / 2
    if random.random() < 0.5:  # a crescent
        below = edge_mm + (thickness_mm - edge_mm) * (1 - (side / half_mm).square()) - depth
    else:  # a flat bottom and slanted sides
        bottom_mm, rise_mm = half_mm * random.uniform(0.3, 0.7), thickness_mm + curvature * half_mm**2 / 2 - edge_mm
        slope = rise_mm / (half_mm - bottom_mm)
        below = thickness_mm - flat_depth
        below = torch.minimum(below, (below - slope * (side - bottom_mm)) / np.hypot(1, slope))
    shell = torch.minimum(torch.minimum(depth, below), half_mm - side)
    wall = log_uniform(random, 0.6, 2.2)
    density = torch.maximum(density, _hollow(shell, wall, random))
    if random.random() < 0.25:  # a double wall
        density += _hollow(shell - random.uniform(4, 10), wall * random.uniform(0.4, 1), random)
    if random.random() < 0.25:  # rails
        rails = torch.maximum((side - half_mm * random.uniform(0.5, 1)).abs(), (depth - random.uniform(0, 30)).abs())
        density += _hollow(random.uniform(3, 10) - rails, log_uniform(random, 0.8, 2), random)
    return density


def _hollow(depth_mm: torch.Tensor, wall: float, random: np.random.Generator) -> torch.Tensor:
    """A shape with foam inside and a thin wall of density `wall`."""
    foam = log_uniform(random, 0.01, 0.12) * inside(depth_mm, 2.0)
    return foam + wall * torch.exp(-(depth_mm / log_uniform(random, 1.4, 2.8)).square())
