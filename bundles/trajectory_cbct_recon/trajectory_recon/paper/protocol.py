"""Objects, their split, and their scans along the paper's orbit."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from cbctkit.errors import InputError, require_choice
from cbctkit.geometry import ORBITS, Grid, Scanner, make_orbit
from cbctkit.images import WATER_PER_MM, Scan, Volume, resample
from cbctkit.io import IMAGE_SUFFIXES
from cbctkit.simulation import MESH_SUFFIXES, Physics, acquire, halved, mesh_object, random_object
from trajectory_recon.sources import is_mesh, read_ct

PARTS = ("training", "validation", "test", "all")
BOX_MM = 64.0
MATERIAL_PER_MM = 2 / BOX_MM  # an object's main material, and the unit of the loss and of the MSE
_FIRST_TRAINING_SEED = 2**20
_PROCEDURAL = {"validation": range(1000, 1008), "test": range(32), "all": range(32)}


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """Objects fill `size`³ voxels in a 64 mm box, seen in `views` views of 1.5·size × size pixels.

    `orbit` is a name of `ORBITS`, or "random" for any of them; it starts at a random angle for each object.
    """

    dataset_dir: str | None = None
    size: int = 64
    views: int = 64
    orbit: str = "shifted-circle"
    photons: float | None = None
    seed: int = 0

    @property
    def grid(self) -> Grid:
        return Grid.centered(self.size, BOX_MM / self.size)

    def sources(self, part: str) -> Sequence[Path | int | None]:
        """Files, of which 72% train, 8% validate and 20% test; or seeds of procedural objects, `None` for a new one."""
        require_choice("part", part, PARTS)
        if self.dataset_dir is None:
            return _PROCEDURAL.get(part, [None])
        suffixes = MESH_SUFFIXES + IMAGE_SUFFIXES
        files = sorted(
            path for path in Path(str(self.dataset_dir)).rglob("[!.]*") if path.name.lower().endswith(suffixes)
        )
        if len(files) < (1 if part == "all" else 3):
            raise InputError(
                f"{self.dataset_dir} holds {len(files)} meshes or CTs. A split needs 3; to score all, pass --part all."
            )
        if part == "all":
            return files
        test, validation = (max(round(share * len(files)), 1) for share in (0.2, 0.08))
        order = np.random.default_rng(self.seed).permutation(len(files))
        return [files[index] for index in np.split(order, [test, test + validation])[2 - PARTS.index(part)]]

    def scan(
        self, source: Path | int, seed: int | None = None, device: torch.device | str = "cpu"
    ) -> tuple[Scan, Volume]:
        """A scan, projected on a grid twice as fine, and the truth. Without `seed` a source always gives the same."""
        require_choice("orbit", self.orbit, [*ORBITS, "random"])
        seed = zlib.crc32(name_of(source).encode()) if seed is None else seed
        random, turn = np.random.default_rng([seed, 1]), np.eye(4)
        turn[:3, :3] = Rotation.from_euler("z", random.uniform(0, 360), degrees=True).as_matrix()
        scanner = Scanner((self.size * 3 // 2, self.size), 4.5 * BOX_MM / self.size, 150.0, 600.0)
        orbit = str(random.choice(list(ORBITS))) if self.orbit == "random" else self.orbit
        fine = _object(source, self.grid.resized(2 * self.size), seed, device)
        trajectory = make_orbit(orbit, scanner, self.views).moved(turn)
        return acquire(fine, trajectory, Physics(photons=self.photons), seed), halved(fine)


def name_of(source: Path | int) -> str:
    return source.name if isinstance(source, Path) else f"object {source}"


def _object(source: Path | int, grid: Grid, seed: int, device: torch.device | str) -> Volume:
    if isinstance(source, int):
        return random_object(grid, source, device)
    if is_mesh(source):
        return mesh_object(source, grid, seed, device)
    ct = read_ct(source).to(device)  # shrunk to the box, with water as the main material
    box = Grid.centered(grid.shape, ct.grid.size_mm.max() / grid.shape[0], ct.grid.center_mm)
    return Volume(resample(ct, box).data * (MATERIAL_PER_MM / WATER_PER_MM), grid, "1/mm")


@dataclass(frozen=True)
class Samples:
    """A map-style data set of plain tensors. With a `length`, each visit draws from NumPy's global generator."""

    protocol: Protocol
    sources: Sequence[Path | int | None]
    length: int | None = None
    device: torch.device | str = "cpu"

    def __len__(self) -> int:
        return self.length or len(self.sources)

    def __getitem__(self, index: int) -> dict[str, Any]:
        seed = np.random.randint(_FIRST_TRAINING_SEED, 2**31) if self.length else None
        source = self.sources[index if seed is None else seed % len(self.sources)]
        scan, truth = self.protocol.scan(seed or 0 if source is None else source, seed, self.device)
        return {"projections": scan.data, "vectors": torch.tensor(scan.trajectory.vectors), "truth": truth.data}
