"""Random scanners, orbits and doses: the range that one set of weights must serve."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from cbctkit.geometry import ORBITS, Grid, Trajectory, make_orbit
from cbctkit.images import Scan, Volume, smooth
from cbctkit.simulation import Physics, acquire, fitted_scanner, halved
from cbctkit.simulation.shapes import log_uniform
from cbctkit.workflows.pool import Draw
from trajectory_recon.sources import Source, is_mesh, read_ct
from trajectory_recon.training.subjects import patient, rotation, thing

HELD_OUT_ORBITS = ("dual-circle", "circle-plus-line")  # never trained on, to measure generalisation
_ORBITS = [name for name in ORBITS if name not in HELD_OUT_ORBITS] + [
    "circle",
    "circle",
    "limited-arc",
    "limited-arc",
    "wobble",
    "helix",
]
_OBJECT_SHARE = 0.25
_BODY_MM = 300.0


def simulate_scene(draw: Draw, voxels: int, device: torch.device) -> tuple[Scan, Volume]:
    """A scan of one of the sources or of a procedural object, and its truth in 1/mm on about `voxels` voxels."""
    random = np.random.default_rng(draw.seed)
    is_dense = random.random() < 0.1
    views = round(log_uniform(random, 100, 400) if is_dense else log_uniform(random, 14, 110))
    fine = _fine_volume(draw.sources, voxels, random, device)
    truth = halved(fine)
    physics = Physics(
        photons=None if random.random() < 0.1 else log_uniform(random, 3e3, 1e6),
        electronic_noise=random.uniform(0, 5),
        jitter_px=random.uniform(0, 0.15) if random.random() < 0.2 else 0.0,
    )
    scanned = truth if random.random() < 0.05 else fine
    scan = acquire(scanned, _trajectory(truth.grid, views, random), physics, draw.seed)
    return _with_detector_flaws(scan, random), truth


def _fine_volume(sources: Sequence[Source], voxels: int, random: np.random.Generator, device: torch.device) -> Volume:
    meshes = [Path(str(source)) for source in sources if is_mesh(source)]
    cts = [source for source in sources if not is_mesh(source)]
    if cts and random.random() > _OBJECT_SHARE:
        # Of three draws the widest body wins, since whole bodies are the harder and the commoner case.
        drawn = [read_ct(cts[n]) for n in random.integers(len(cts), size=3)]
        ct = max(drawn, key=lambda ct: min(ct.grid.size_mm[0], _BODY_MM))
        return patient(ct.to(device), voxels, random)
    return thing(meshes, voxels, random, device)


def _with_detector_flaws(scan: Scan, random: np.random.Generator) -> Scan:
    """Now and then, blur that also correlates the noise, and uneven gain that draws rings."""
    data = scan.data
    if random.random() < 0.07:
        data = smooth(data, np.multiply((0, 1, 1), random.uniform(0.3, 0.55)))
    if random.random() < 0.08:
        data = data + data.new_tensor(random.normal(0, random.uniform(0.001, 0.008), data.shape[1:]))
    return scan.with_data(data)


def _trajectory(grid: Grid, views: int, random: np.random.Generator) -> Trajectory:
    name = str(random.choice(_ORBITS))
    field = random.uniform(0.55, 0.95) if random.random() < 0.14 else random.uniform(0.98, 1.2)
    scanner = fitted_scanner(
        grid,
        field=0.62 * field if name == "offset-detector" else field,
        pixel_voxels=log_uniform(random, 0.65, 1.35),
        distance=log_uniform(random, 1.8, 6),
        height=random.uniform(0.55, 0.9) if random.random() < 0.2 else random.uniform(0.98, 1.25),
    )
    options: dict[str, dict[str, float]] = {
        "helix": {"turns": random.uniform(1.2, 3), "pitch": random.uniform(0.15, 0.6)},
        "wobble": {"amplitude_deg": random.uniform(5, 30), "periods": int(random.integers(2, 7))},
        "saddle": {"amplitude_deg": random.uniform(8, 30)},
        "tilted-circle": {"tilt_deg": random.uniform(5, 35)},
        "limited-arc": {"arc_deg": random.uniform(90, 180)},
    }
    return make_orbit(name, scanner, views, **options.get(name, {})).moved(rotation("z", [random.uniform(0, 360)]))
