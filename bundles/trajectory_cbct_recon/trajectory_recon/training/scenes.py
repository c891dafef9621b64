"""Random objects, scanners, orbits and doses: the range that one set of weights must serve."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from cbctkit.geometry import ORBITS, Alignment, Grid, Trajectory, make_orbit
from cbctkit.images import Scan, Volume, resample, smooth
from cbctkit.simulation import Physics, acquire, fitted_scanner, halved, mesh_object, random_object
from cbctkit.simulation.shapes import ellipsoid_depth, inside
from trajectory_recon.sources import Source, is_mesh, read_ct

HELD_OUT_ORBITS = ("dual-circle", "circle-plus-line")  # never trained on, to measure generalisation
_ORBITS = [name for name in ORBITS if name not in HELD_OUT_ORBITS] + ["circle", "circle", "limited-arc", "wobble"]
_OBJECT_SHARE = 0.2


@dataclass(frozen=True)
class Scene:
    """A scan that is simulated only when asked for, on the device that trains."""

    sources: Sequence[Source]
    seed: int
    voxels: int

    def simulate(self, device: torch.device) -> tuple[Scan, Volume]:
        """The scan, and the truth in 1/mm."""
        random = np.random.default_rng(self.seed)
        is_dense = random.random() < 0.12
        views = round(_log_uniform(random, 100, 400) if is_dense else _log_uniform(random, 12, 100))
        fine = self._fine_volume(self.voxels // 2 if is_dense else self.voxels, random, device)
        truth = halved(fine)
        physics = Physics(
            photons=None if random.random() < 0.15 else _log_uniform(random, 4e3, 1e6),
            electronic_noise=random.uniform(0, 5),
            jitter_px=random.uniform(0, 0.15) if random.random() < 0.2 else 0.0,
        )
        scanned = truth if random.random() < 0.1 else fine
        scan = acquire(scanned, _trajectory(truth.grid, views, random), physics, self.seed)
        return _with_detector_flaws(scan, random), truth

    def _fine_volume(self, voxels: int, random: np.random.Generator, device: torch.device) -> Volume:
        meshes = [source for source in self.sources if is_mesh(source)]
        cts = [source for source in self.sources if not is_mesh(source)]
        if cts and random.random() > _OBJECT_SHARE:
            # Of two draws the wider body wins, since whole bodies are the harder and the commoner case.
            ct = max((read_ct(cts[n]) for n in random.integers(len(cts), size=2)), key=lambda ct: ct.grid.size_mm[0])
            return _posed(ct.to(device), voxels, random)
        grid = Grid.centered(2 * round(voxels ** (1 / 3)), 0.5)
        if meshes and random.random() < 0.5:
            volume = mesh_object(Path(str(meshes[random.integers(len(meshes))])), grid, self.seed, device)
        else:
            volume = random_object(grid, self.seed, device)
        return volume.with_data(volume.data * _log_uniform(random, 0.5, 3))


class Scenes(torch.utils.data.Dataset):
    """`length` random scenes of about `voxels` voxels, made from the sources in `data` and from procedural objects."""

    def __init__(self, data: Sequence[Source], length: int, voxels: int = 320_000) -> None:
        self.data, self.length, self.voxels = data, length, voxels

    def __len__(self) -> int:
        return self.length if self.data else 0

    def __getitem__(self, index: int) -> Scene:
        return Scene(self.data, int(np.random.randint(2**31 - 1)), self.voxels)


def _log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def _rotation(axes: str, angles_deg: Sequence[float]) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler(axes, angles_deg, degrees=True).as_matrix()
    return matrix


def _posed(ct: Volume, voxels: int, random: np.random.Generator) -> Volume:
    """A stretch of the CT at a random voxel size, turned a little. A body too wide for the grid is trimmed."""
    size_mm = np.abs(ct.grid.voxel_to_world[:3, :3]) @ ct.grid.shape
    width = voxels ** (1 / 3) * random.uniform(1.0, 1.75)
    voxel_mm = max(size_mm[0] / width * (random.uniform(0.45, 1) if random.random() < 0.5 else 1), 1.3)
    spacing_mm = voxel_mm * np.array([1, 1, _log_uniform(random, 0.8, 2.4) if random.random() < 0.4 else 1])
    across = np.minimum(size_mm[:2] / voxel_mm, (width, width * random.uniform(0.7, 1))).round()
    shape = np.maximum([*across, min(voxels // across.prod(), size_mm[2] // spacing_mm[2])], 8)
    grid = Grid.centered(2 * shape, spacing_mm / 2)
    slack_mm = np.maximum(size_mm - grid.size_mm, 0)
    pose = _rotation("zxy", random.normal(0, (6, 3, 3)).tolist()) @ np.diag([random.choice([-1, 1]), 1, 1, 1])
    pose[:3, 3] = ct.grid.center_mm + slack_mm * random.uniform(-0.5, 0.5, 3) * (0.7, 0.7, 1)
    data = resample(ct, grid, Alignment(pose)).data * random.uniform(0.85, 1.15)
    if slack_mm[:2].max() > 10:
        outline = ellipsoid_depth(grid.points(data.device).movedim(-1, 0), 0, (*0.48 * grid.size_mm[:2], np.inf), 2.3)
        data *= inside(outline, voxel_mm * random.uniform(0.5, 1.5))
    return Volume(_with_spots(data, random), grid, "1/mm")


def _with_spots(data: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Adds faint lesions to soft tissue, so that the network learns to keep them, and now and then metal."""
    for spot in range(random.integers(12)):
        radii = random.uniform(2, 7) * random.uniform(0.8, 1.2, 3)
        corner = [random.integers(max(count - 18, 1)) for count in data.shape]
        box = data[tuple(slice(first, first + 18) for first in corner)]
        ball = inside(ellipsoid_depth(Grid.centered(box.shape, 1).points(box.device).movedim(-1, 0), 0, radii), 1)
        is_metal = spot == 0 and random.random() < 0.15
        box *= 1 + ball * (random.uniform(2, 8) if is_metal else random.choice([-1, 1]) * random.uniform(0.04, 0.25))
    return data


def _with_detector_flaws(scan: Scan, random: np.random.Generator) -> Scan:
    """Now and then, blur that also correlates the noise, and uneven gain that draws rings."""
    data = scan.data
    if random.random() < 0.12:
        data = smooth(data, np.multiply((0, 1, 1), random.uniform(0.3, 0.55)))
    if random.random() < 0.12:
        data = data + data.new_tensor(random.normal(0, random.uniform(0.001, 0.008), data.shape[1:]))
    return scan.with_data(data)


def _trajectory(grid: Grid, views: int, random: np.random.Generator) -> Trajectory:
    name = str(random.choice(_ORBITS))
    field = random.uniform(0.55, 0.95) if random.random() < 0.15 else random.uniform(1.0, 1.25)
    scanner = fitted_scanner(
        grid,
        field=0.62 * field if name == "offset-detector" else field,
        pixel_voxels=_log_uniform(random, 0.6, 1.4),
        distance=_log_uniform(random, 1.8, 6),
        height=random.uniform(0.55, 0.9) if random.random() < 0.3 else random.uniform(1.0, 1.3),
    )
    options: dict[str, dict[str, float]] = {
        "helix": {"turns": random.uniform(1.2, 3), "pitch": random.uniform(0.15, 0.6)},
        "wobble": {"amplitude_deg": random.uniform(5, 30), "periods": int(random.integers(2, 7))},
        "saddle": {"amplitude_deg": random.uniform(8, 30)},
        "tilted-circle": {"tilt_deg": random.uniform(5, 35)},
        "limited-arc": {"arc_deg": random.uniform(90, 180)},
    }
    return make_orbit(name, scanner, views, **options.get(name, {})).moved(_rotation("z", [random.uniform(0, 360)]))
