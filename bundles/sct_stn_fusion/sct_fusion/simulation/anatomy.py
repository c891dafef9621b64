"""How a patient differs from one day to another."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from cbctkit.geometry import Alignment, Grid
from cbctkit.images import AIR_HU, Volume, reduced, smooth
from cbctkit.simulation.shapes import log_uniform
from sct_fusion.filters import grown, shrunk
from sct_fusion.simulation.fields import random_field, random_voxel
from sct_fusion.tissues import body_mask, lung_mask

# From points (..., 3) in mm about a shape's centre, and its grid, to the signed distance to its surface.
Shape = Callable[[torch.Tensor, Grid], torch.Tensor]


def random_deformation(rng: np.random.Generator, ct: Volume, strength: float, *, filling: bool = False) -> Alignment:
    """Posture, breathing, and organs that shift between the bones. With `filling`, some also swell or empty."""
    grid = ct.grid.resized(np.maximum(np.round(ct.grid.size_mm / 6), 2))
    bone, tissue = (reduced((ct.data > level).float(), grid.shape) for level in (250, -950))
    mobile = smooth(((smooth(tissue, 2.0) > 0.9) & (smooth(bone, 1.0) < 0.03)).float(), 1.5)
    displacement = 3.0 * random_field(rng, grid, 160, 3) + 1.0 * random_field(rng, grid, 60, 3)
    displacement += mobile * rng.uniform(0, 3) * random_field(rng, grid, 35, 3)
    displacement[2] += smooth(mobile, 2.0) * rng.uniform(-12, 12)
    displacement *= strength
    for _ in range(rng.integers(1, 4) if filling else 0):
        displacement += smooth(mobile, 1.0) * _swelling(rng, grid, (mobile > 0.8) & (grid.points()[..., 2].abs() < 60))
    return Alignment(displacement=displacement, grid=grid)


def _swelling(rng: np.random.Generator, grid: Grid, sites: torch.Tensor) -> torch.Tensor:
    """A displacement (3, i, j, k) of up to about 20 mm, as when a stomach or a bladder grows and pushes on."""
    center, radius_mm = random_voxel(rng, sites), rng.uniform(25, 55)
    if center is None:
        return torch.zeros(3, *grid.shape)
    offsets = (grid.points() - grid.points()[tuple(center)]) / radius_mm
    push = rng.uniform(-0.5, 0.5) * offsets + torch.tensor(rng.normal(0, 0.15, 3)).float()
    return (radius_mm * push * torch.exp(-0.5 * offsets.square().sum(dim=-1, keepdim=True))).movedim(-1, 0)


class Day:
    """A CT (HU, on a grid along the RAS axes) that is edited in place. New things lie in the mask `region`."""

    def __init__(self, rng: np.random.Generator, ct: Volume, region: torch.Tensor) -> None:
        self.rng, self.grid, self.hu = rng, ct.grid, ct.data.clone()
        self.body = body_mask(ct)
        self.lung = lung_mask(ct, self.body)
        deep = shrunk(self.body & ~self.lung, self._voxels(10))
        self.near_bone = grown(self.hu > 330, self._voxels(6))
        self.soft = deep & ~self.near_bone
        self.sites, self.lung_sites = self.soft & region, self.lung & region

    @property
    def volume(self) -> Volume:
        return Volume(self.hu, self.grid, "HU")

    def change_at_random(self) -> None:
        for change, chance, most in (
            (self.change_contrast, 0.5, 1),
            (self.release_gas, 0.7, 1),
            (self.add_lesion, 0.5, 3),
            (self.add_lung_lesion, 0.5, 3),
            (self.add_gas, 0.8, 6),
            (self.add_implant, 0.55, 5),
            (self.change_outline, 0.35, 1),
        ):
            for _ in range(self.rng.integers(1, most + 1) if self.rng.random() < chance else 0):
                change()

    def change_contrast(self) -> None:
        """Contrast agent washes out of, or into, the organs that are brighter than muscle."""
        gain = (self.rng.uniform(-1.2, 1.0) + 0.6 * random_field(self.rng, self.grid, 80)[0]).clamp(-1, 2.5)
        enhancement = (smooth(self.hu, 0.7) - 40).clamp(0, 250)
        self.hu += gain * enhancement * smooth((self.body & ~self.near_bone).float(), 1.0) ** 2

    def release_gas(self) -> None:
        gas = self.body & (self.hu < -250) & ~grown(self.lung, 3) & shrunk(self.body, (3, 3, 0))
        gone = grown(gas) & (random_field(self.rng, self.grid, 90)[0] > self.rng.uniform(-1.5, 0.5))
        content = self.rng.uniform(-10, 30) + 20 * random_field(self.rng, self.grid, 12)[0]
        self.hu = torch.where(gone, torch.maximum(self.hu, content), self.hu)

    def add_gas(self) -> None:
        """A pocket, a pocket above a fluid level, or a cloud of bubbles."""
        radius_mm, kind = log_uniform(self.rng, 5, 32), self.rng.random()
        blob = self._blob(radius_mm)

        def pocket(points: torch.Tensor, grid: Grid) -> torch.Tensor:
            if kind < 0.25:
                return torch.maximum(blob(points, grid), -points[..., 1])
            if kind < 0.45:
                return torch.maximum(blob(points, grid), 1.5 * random_field(self.rng, grid, 7)[0] + 1)
            return blob(points, grid)

        self._paint(self.sites, pocket, 2 * radius_mm, self.rng.uniform(AIR_HU, -960), self.soft)

    def stir_gas(self) -> None:
        """Gas shifts by a few voxels."""
        region = smooth((grown(self.soft & (self.hu < -500), 4) & self.soft).float(), 1.0)
        self.hu = torch.lerp(self.hu, self.hu.roll(self.rng.integers(-3, 4, 3).tolist(), (0, 1, 2)), region)

    def add_lesion(self) -> None:
        """A mass, a cyst, fat, or oral contrast agent."""
        radius_mm = log_uniform(self.rng, 6, 30)
        hu = self.rng.uniform(-110, 130) if self.rng.random() < 0.8 else self.rng.uniform(150, 900)
        self._paint(self.sites, self._blob(radius_mm), 2 * radius_mm, hu, self.soft)

    def add_lung_lesion(self) -> None:
        radius_mm = log_uniform(self.rng, 4, 30)
        self._paint(self.lung_sites, self._blob(radius_mm), 2 * radius_mm, self.rng.uniform(-20, 50), self.body)

    def add_implant(self) -> None:
        """A marker, a needle, a stent or a solid part."""
        kinds = ((1.2, 3.0), (1.0, 50.0), (4.0, 30.0), (self.rng.uniform(3, 9), self.rng.uniform(0, 15)))
        kind = self.rng.integers(len(kinds))
        radius_mm, half_length_mm = np.multiply(kinds[kind], self.rng.uniform(0.7, 1.3, 2))
        axis = torch.tensor(Rotation.random(random_state=self.rng).as_matrix()[0], dtype=torch.float32)

        def rod(points: torch.Tensor, grid: Grid) -> torch.Tensor:
            nearest = (points @ axis).clamp(-half_length_mm, half_length_mm)[..., None] * axis
            distance = (points - nearest).norm(dim=-1) - radius_mm
            return distance.abs() - 0.4 if kind == 2 else distance

        self._paint(self.sites, rod, half_length_mm + radius_mm + 4, log_uniform(self.rng, 1200, 7000), self.body)

    def change_outline(self) -> None:
        """Fat comes or goes under the skin, by up to 12 mm."""
        sigma_mm = 6.0
        depth_mm = sigma_mm * torch.logit(smooth(self.body.float(), sigma_mm / self.grid.spacing_mm), 1e-3) / 1.9
        loss_mm = (self.rng.uniform(-7, 7) + 3 * random_field(self.rng, self.grid, 150)[0]).clamp(-12, 12)
        inside = ((depth_mm - loss_mm) / self.grid.spacing_mm[0] + 0.5).clamp(0, 1)
        skin = torch.lerp(torch.tensor(AIR_HU), torch.tensor(self.rng.uniform(-110, 0)), inside)
        gained = torch.where(shrunk(self.body, 2), self.hu, torch.maximum(self.hu, skin))
        lost = torch.where(grown(self.body) & ~self.near_bone & (inside < 1), torch.minimum(self.hu, skin), self.hu)
        self.hu = torch.where(loss_mm < 0, gained, lost)

    def _blob(self, radius_mm: float) -> Shape:
        frame = Rotation.random(random_state=self.rng).as_matrix() / self.rng.uniform(0.55, 1.5, 3)
        roughness_mm = self.rng.uniform(0, 0.25) * radius_mm

        def blob(points: torch.Tensor, grid: Grid) -> torch.Tensor:
            bumps = roughness_mm * random_field(self.rng, grid, max(radius_mm, 8))[0]
            return (points @ points.new_tensor(frame)).norm(dim=-1) - radius_mm + bumps

        return blob

    def _paint(self, sites: torch.Tensor, shape: Shape, reach_mm: float, hu: float, allowed: torch.Tensor) -> None:
        center = random_voxel(self.rng, sites)
        if center is None:
            return
        reach = self._voxels(reach_mm)
        first, end = np.maximum(center - reach, 0), np.minimum(center + reach + 1, self.grid.shape)
        box, window = self.grid.padded(-first, end - self.grid.shape), tuple(map(slice, first, end))
        points = box.points() - torch.tensor(self.grid.voxel_to_world[:3] @ np.append(center, 1)).float()
        share = (0.5 - shape(points, box) / float(self.grid.spacing_mm[0])).clamp(0, 1)
        share *= (8 * smooth(allowed[window].float(), 3.0) - 4).clamp(0, 1) * self.body[window]
        self.hu[window] += smooth(share, self.rng.uniform(0.3, 0.6)) * (hu - self.hu[window])

    def _voxels(self, distance_mm: float) -> np.ndarray:
        return np.ceil(distance_mm / self.grid.spacing_mm).astype(int)
