"""A treatment room's CBCT, with its faults."""

from dataclasses import dataclass

import numpy as np
import torch

from cbctkit.geometry import Grid, Scanner, Trajectory, make_orbit
from cbctkit.images import AIR_HU, Scan, Volume, smooth
from cbctkit.simulation import Physics, acquire
from cbctkit.simulation.shapes import log_uniform
from cbctkit.solvers import fdk
from sct_fusion.simulation.fields import random_field

_HALF_FAN_OFFSET = 0.35


@dataclass(frozen=True)
class Protocol:
    """The field is a cylinder about the origin's z axis. `shading` scales the faults that are added to the image."""

    orbit: str = "circle"
    views: int = 200
    diameter_mm: float = 260.0
    height_mm: float = 160.0
    voxel_mm: tuple[float, float, float] = (2.0, 2.0, 2.5)
    pixel_mm: float = 1.6  # at the isocentre
    physics: Physics = Physics(photons=2e5, scatter=0.1, beam_hardening=0.15)  # noqa: RUF009 (frozen)
    shading: float = 1.0

    @property
    def grid(self) -> Grid:
        size_mm = (self.diameter_mm + 8, self.diameter_mm + 8, self.height_mm)
        return Grid.centered(np.ceil(np.divide(size_mm, self.voxel_mm)), self.voxel_mm)

    @property
    def trajectory(self) -> Trajectory:
        width_mm = 1.02 * self.diameter_mm / (1 + 2 * _HALF_FAN_OFFSET * (self.orbit == "offset-detector"))
        shape = np.ceil(np.array([self.height_mm / (1 - self.diameter_mm / 2000), width_mm]) / self.pixel_mm) + 2
        return make_orbit(self.orbit, Scanner(tuple(shape.astype(int)), 1.5 * self.pixel_mm), self.views)

    def field(self, grid: Grid) -> torch.Tensor:
        """The mask of the voxels of `grid` that are in the field."""
        x, y, z = grid.points().unbind(-1)
        return (torch.hypot(x, y) < self.diameter_mm / 2) & (z.abs() < self.height_mm / 2)


def draw_protocol(rng: np.random.Generator, height_mm: float) -> Protocol:
    """Anything from a sparse, noisy scan of a small field to a good half-fan scan of the whole body."""
    orbit = str(rng.choice(["circle", "short-scan", "offset-detector"], p=[0.4, 0.3, 0.3]))
    wide = orbit == "offset-detector" or rng.random() < 0.15
    in_plane_mm = rng.uniform(1.7, 2.3) if rng.random() < 0.7 and not wide else rng.uniform(2.0, 3.3)
    fewest_views = 48 if orbit == "offset-detector" else 16
    physics = Physics(
        photons=log_uniform(rng, 1e5, 4e6),
        electronic_noise=rng.uniform(0, 8),
        scatter=0.25 * rng.random() ** 2,
        beam_hardening=rng.uniform(0, 0.2),
        motion_mm=rng.uniform(0, 2.5) if rng.random() < 0.3 else 0.0,
        jitter_px=rng.uniform(0, 0.15),
    )
    return Protocol(
        orbit=orbit,
        views=round(log_uniform(rng, fewest_views, 100) if rng.random() < 0.3 else log_uniform(rng, 100, 500)),
        diameter_mm=rng.uniform(380, 460) if wide else rng.uniform(200, 290),
        height_mm=height_mm,
        voxel_mm=(in_plane_mm, in_plane_mm, rng.uniform(2, 3.3) if rng.random() < 0.85 else rng.uniform(3.3, 5)),
        pixel_mm=in_plane_mm * rng.uniform(0.6, 1),
        physics=physics,
        shading=rng.uniform(0, 1.4) if rng.random() < 0.8 else 0.0,
    )


def scan_patient(rng: np.random.Generator, patient: Volume, protocol: Protocol, later: Volume | None = None) -> Volume:
    """A CBCT of `patient` (HU), in grey values of a random scale. The last quarter of the views see `later`."""
    trajectory, grid = protocol.trajectory, protocol.grid
    seed, cut = int(rng.integers(2**31)), len(trajectory) if later is None else 3 * len(trajectory) // 4
    data = [acquire(patient, trajectory[:cut], protocol.physics, seed)]
    if later is not None:
        data.append(acquire(later, trajectory[cut:], protocol.physics, seed + 1))
    scan = Scan(torch.cat([part.data for part in data]), trajectory)
    window = str(rng.choice(["ramp", "shepp-logan", "hann"], p=[0.45, 0.4, 0.15]))
    density = fdk(scan, grid, window=window).to_hu().data / 1000 + 1
    if rng.random() < 0.25:  # as after resampling to another grid
        density = smooth(density, rng.uniform(0.3, 0.65))
    density = _shaded(rng, density, protocol)
    if rng.random() < 0.6:
        density = density.clamp(min=float(rng.choice([0, 0, -0.024])))
    values = 1000 * density.masked_fill(~protocol.field(grid), 0) + AIR_HU
    scale, offset = [(1, 0), (1, 0), (rng.uniform(0.6, 1.5), 1000), (2e-5, 1000)][rng.integers(4)]
    return Volume((values + offset) * scale, grid)


def _shaded(rng: np.random.Generator, density: torch.Tensor, protocol: Protocol) -> torch.Tensor:
    """What the projection model lacks: the bowtie's shading and crescents, and the rim of a plain truncated FDK."""
    grid, strength = protocol.grid, protocol.shading
    points = grid.points()[:, :, :1]
    radius_mm, angle = points[..., :2].norm(dim=-1), torch.atan2(points[..., 1], points[..., 0])
    depth_mm = (protocol.diameter_mm / 2 - radius_mm).clamp(min=0)

    def side() -> torch.Tensor:
        return torch.sigmoid(rng.uniform(2, 6) * (torch.cos(angle - rng.uniform(0, 2 * np.pi)) - rng.uniform(-1, 0.7)))

    gain = 0.1 * random_field(rng, grid, 300)[0] + 0.02 * random_field(rng, grid, 80)[0]
    gain += rng.uniform(-0.35, 0.2) * (2 * radius_mm / protocol.diameter_mm) ** 2
    ring_mm = radius_mm - rng.uniform(0.3, 1) * protocol.diameter_mm / 2
    gain += rng.normal(0, 0.06) * side() * torch.tanh(ring_mm / 3) * torch.exp(-ring_mm.abs() / 20)
    density = density * torch.exp(strength * gain)
    # Where the wall cuts the patient, the scanner's guess at the rest of them is too small or too large.
    at_wall = density.clamp(0, 1) * (depth_mm > 0) * (depth_mm < 12)
    cut = (4 * smooth(at_wall, rng.uniform(8, 25) / grid.spacing_mm)).clamp(max=1)
    cut = cut.maximum(smooth(cut, 20 / grid.spacing_mm).mul(2).clamp(max=1))
    for sign, chance in ((1, 0.6), (-1, 0.6)):
        if rng.random() < chance:
            profile = torch.exp(-((depth_mm / log_uniform(rng, 5, 25)) ** rng.uniform(0.8, 1.8)))
            density = density + sign * strength * rng.uniform(0.3, 1.8) * side() * profile * cut
    return density
