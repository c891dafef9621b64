"""A procedural torso: fat, muscle, spine, ribs, lungs, heart, liver, spleen, kidneys, stomach and bowel gas."""

import numpy as np
import torch

from cbctkit.geometry import Grid
from cbctkit.images import AIR_HU, Volume
from cbctkit.simulation.shapes import ellipsoid_depth, inside

Triple = tuple[float, float, float] | np.ndarray
TORSO_SIZE_MM = (360.0, 270.0, 240.0)


def torso_phantom(grid: Grid | None = None, seed: int = 0, day: int = 0, device: torch.device | str = "cpu") -> Volume:
    """A supine torso about the origin, in HU, by default on 2.5 mm voxels. It continues past any grid's ends.

    `seed` picks the patient. Another `day` is the same patient with other gas, breathing and outline.
    """
    grid = grid or Grid.centered(1, TORSO_SIZE_MM).with_spacing(2.5)
    patient, today = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1, day])
    points = grid.points(device).movedim(-1, 0).contiguous()
    points /= points.new_tensor(patient.uniform(0.9, 1.04, 3)).view(3, 1, 1, 1)
    _bend(points, patient, 4.0)
    _bend(points, today, 1.5)
    torso = _Canvas(points, float(grid.spacing_mm.mean()), patient)
    wall = ellipsoid_depth(points, 0, (145, 100, np.inf), 2.4)
    torso.paint(wall + patient.uniform(8, 14) + today.uniform(-2, 2), -100)
    torso.paint(wall, 45)
    torso.paint(wall - 17, -90)
    _paint_skeleton(torso, wall)
    points[2] += today.uniform(-8, 8) * (wall / 50).clamp(0, 1)  # breathing
    _paint_organs(torso, patient, today)
    return Volume(torso.values, grid, "HU")


class _Canvas:
    def __init__(self, points: torch.Tensor, edge_mm: float, patient: np.random.Generator) -> None:
        self.points, self.edge_mm, self.patient = points, edge_mm, patient
        self.values = torch.full_like(points[0], AIR_HU)
        self.room: torch.Tensor | None = None  # a depth that confines all painting

    def paint(self, depth: torch.Tensor, hu: float) -> None:
        depth = depth if self.room is None else torch.minimum(depth, self.room)
        self.values.lerp_(self.values.new_tensor(hu), inside(depth, self.edge_mm))

    def organ(self, center_mm: Triple, radii_mm: Triple | float, hu: float) -> torch.Tensor:
        """Paints an ellipsoid that differs a little between patients, and returns its depth."""
        center, radii = center_mm + self.patient.uniform(-4, 4, 3), radii_mm * self.patient.uniform(0.9, 1.1, 3)
        depth = ellipsoid_depth(self.points, center, radii)
        self.paint(depth, hu)
        return depth


def _bend(points: torch.Tensor, random: np.random.Generator, amplitude_mm: float) -> None:
    for axis in range(3):
        wave = torch.tensordot(points.new_tensor(random.normal(0, 0.012, 3)), points, 1)
        points[axis] += amplitude_mm * torch.sin(wave + random.uniform(0, 2 * np.pi))


def _paint_skeleton(torso: _Canvas, wall: torch.Tensor) -> None:
    x, y, z = torso.points
    level_mm = torso.patient.uniform(25, 30)
    from_vertebra = ((z % level_mm) - level_mm / 2).abs()
    column = ellipsoid_depth(torso.points, (0, -45, 0), (20, 17, np.inf))
    canal = ellipsoid_depth(torso.points, (0, -70, 0), (8, 7, np.inf))
    torso.paint(ellipsoid_depth(torso.points, (0, -76, 0), (48, 20, np.inf)), 50)
    torso.paint(column, 90)
    vertebra = torch.minimum(column, 0.4 * level_mm - from_vertebra)
    spine = torch.maximum(canal + 5, ellipsoid_depth(torso.points, (0, -84, 0), (4, 11, np.inf)))
    from_rib = (((z + 0.3 * y) % level_mm) - level_mm / 2).abs()
    ribs = torch.minimum(5 - torch.hypot(wall - 10, 0.8 * from_rib), torch.minimum(z + 50 - 0.5 * y, x.abs() - 18))
    sternum = ellipsoid_depth(torso.points, (0, 90, 90), (14, 6, 70))
    for bone in vertebra, torch.minimum(spine, 0.3 * level_mm - from_vertebra), ribs, sternum:
        torso.paint(bone, 750)
        torso.paint(bone - 2.5, 220)
    torso.paint(canal, 20)
    torso.room = torch.minimum(wall - 17, -ellipsoid_depth(torso.points, (0, -66, 0), (27, 41, np.inf)))


def _paint_organs(torso: _Canvas, patient: np.random.Generator, today: np.random.Generator) -> None:
    x, y, z = torso.points
    phases = patient.uniform(0, 2 * np.pi, 3)
    vessels = torch.sin(0.21 * x + 0.07 * z + phases[0]) + torch.sin(0.19 * y - 0.09 * z + phases[1])
    vessels = 5 * (vessels + 0.3 * torch.sin(0.11 * z + 0.05 * x + phases[2]) - 1.85)
    for side in 1, -1:
        lung = torso.organ((72 * side, -3, 110), (66, 92, 115), -830)
        torso.paint(torch.minimum(lung, vessels), -50)
    torso.organ((-18, 35, 80), (55, 45, 48), 45)  # heart
    liver = torso.organ((55, 8, -5), (80, 72, 58), 60)
    torso.paint(torch.minimum(liver - 8, vessels), 120)
    torso.organ((70, 15, -5), 9, 10)  # a lesion
    torso.organ((-92, -30, 0), (30, 42, 42), 50)  # spleen
    for side in 1, -1:
        kidney = torso.organ((62 * side, -38, -88), (26, 24, 48), 110)
        torso.paint(kidney - 14, 0)
    stomach = torso.organ((-50, 35, -12), (40, 34, 42), 35)
    torso.paint(torch.minimum(stomach - 5, y - today.uniform(30, 60)), AIR_HU)
    for _ in range(9):
        loop = torso.organ(patient.uniform((-90, 10, -140), (90, 55, -70)), patient.uniform(13, 26, 3), 30)
        if today.random() < 0.4:
            torso.paint(loop - today.uniform(3, 7), AIR_HU)
    torso.organ((-14, -12, 0), (11, 11, np.inf), 140)  # aorta
