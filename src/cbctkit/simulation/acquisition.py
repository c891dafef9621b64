"""What a real scanner does to line integrals."""

import math
from dataclasses import asdict, dataclass

import numpy as np
import torch

from cbctkit.errors import InputError
from cbctkit.geometry import Gantry, Trajectory
from cbctkit.images import Scan, Volume, smooth
from cbctkit.projection import Projector

_MOST_RAYS_ACROSS_PIXEL = 3
_BATCH_RAYS = 2**25
_BREATHS = 5.3  # in one scan


@dataclass(frozen=True)
class Physics:
    """Each effect is off at its default."""

    photons: float | None = None  # per pixel and view, in air
    electronic_noise: float = 0.0  # standard deviation, in photons; acts with `photons`
    scatter: float = 0.0  # scatter over primary behind one unit of line integral; 0.05 to 0.3 is usual
    beam_hardening: float = 0.0  # two equal beams are attenuated 1 ± this times as much; 0.2 is usual
    motion_mm: float = 0.0  # amplitude of a periodic, rigid movement of the object
    jitter_px: float = 0.0  # standard deviation of the detector's shift in each view

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"The setting {name} must be a number of at least 0, but is {value}.")
        if self.photons == 0 or self.beam_hardening >= 1:
            raise InputError(f"Photons must be above 0 and beam hardening below 1, but got {self}.")


IDEAL = Physics()


def acquire(volume: Volume, trajectory: Trajectory, physics: Physics = IDEAL, seed: int = 0) -> Scan:
    """A scan of `volume` (HU or 1/mm), on its device. Motion and jitter are not recorded in the scan's trajectory.

    A pixel averages up to 3×3 rays, about one for each voxel that it covers.
    """
    volume = volume.to_attenuation()
    ratio = Gantry(trajectory).pixel_mm.mean() / volume.grid.spacing_mm.min()
    rays = int(np.clip(round(ratio), 1, _MOST_RAYS_ACROSS_PIXEL))
    actual = _disturbed(trajectory, physics, np.random.default_rng(seed))
    actual = actual.resized(tuple(rays * count for count in trajectory.detector_shape))
    generator = torch.Generator(volume.data.device).manual_seed(seed)
    data = volume.data.new_empty(trajectory.shape)
    batch = max(_BATCH_RAYS // math.prod(actual.detector_shape), 1)
    for first in range(0, len(actual), batch):
        part = actual[first : first + batch]
        integrals = Scan(Projector(volume.grid, part)(volume.data), part).binned(rays, rays).data
        data[first : first + batch] = _measured(integrals, physics, generator)
    return Scan(data, trajectory)


def _disturbed(trajectory: Trajectory, physics: Physics, random: np.random.Generator) -> Trajectory:
    direction = random.normal(size=3) * (0.3, 0.5, 1.0)
    phases = 2 * np.pi * (np.linspace(0, _BREATHS, len(trajectory)) + random.random())
    moves = np.tile(np.eye(4), (len(trajectory), 1, 1))
    moves[:, :3, 3] = physics.motion_mm * np.outer(np.sin(phases), direction / np.linalg.norm(direction))
    return trajectory.moved(moves).shifted(*physics.jitter_px * random.normal(size=(2, len(trajectory))))


def _measured(integrals: torch.Tensor, physics: Physics, generator: torch.Generator) -> torch.Tensor:
    if physics.beam_hardening:
        spread = physics.beam_hardening * integrals
        integrals = integrals + math.log(2) - torch.logaddexp(spread, -spread)
    if not physics.scatter and physics.photons is None:
        return integrals
    intensity = torch.exp(-integrals)
    if physics.scatter:
        width = integrals.shape[2] / 6
        intensity = intensity + physics.scatter * smooth(intensity * integrals, (0, width, width))
    if physics.photons is None:
        return -intensity.clamp(min=1e-30).log()
    counts = torch.poisson(intensity * physics.photons, generator)
    if physics.electronic_noise:
        counts += torch.empty_like(counts).normal_(0, physics.electronic_noise, generator=generator)
    return -(counts.clamp(min=0.5) / physics.photons).log()
