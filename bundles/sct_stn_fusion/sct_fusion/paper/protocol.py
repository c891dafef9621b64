"""Splits, CBCT quality levels and misalignments, which are the same for every model (section 2.2)."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from cbctkit.errors import InputError, require_choice
from cbctkit.geometry import Grid, make_orbit
from cbctkit.images import Volume, resample
from cbctkit.io import read_volume
from cbctkit.simulation import Physics, acquire, fitted_scanner, torso_phantom
from cbctkit.solvers import fdk
from sct_fusion.filters import grown
from sct_fusion.paper.layouts import Case, find_cases
from sct_fusion.paper.misalignment import RandMisalignd
from sct_fusion.paper.network import require_size
from sct_fusion.paper.sampling import downsampled, roughly_in_hu, upright
from sct_fusion.tissues import body_mask

PARTS = ("training", "validation", "test", "all")
_PHYSICS = Physics(photons=1e5, electronic_noise=5, scatter=0.1, beam_hardening=0.1)
_MASK_MARGIN_MM = 10.0
_PHANTOMS = 10


@dataclass(frozen=True)
class Subject:
    """A case, or the seed of a built-in phantom, at one number of views; `None` is a measured CBCT."""

    source: Case | int
    views: int | None

    @property
    def name(self) -> str:
        return self.source.name if isinstance(self.source, Case) else f"phantom {self.source}"

    @property
    def patient(self) -> str:
        return self.source.patient if isinstance(self.source, Case) else self.name

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """One setting of the paper's grid. `views` is one quality level or several; `seed` picks the split.

    Volumes are resampled to `voxel_mm` if given, thinned by `downsampling`, and cut or padded to `crop` if given.
    """

    dataset_dir: str | None = None
    alpha_a: float = 0.25
    couch_mm: float = 0.0
    views: int | Sequence[int] = 32
    seed: int = 0
    voxel_mm: float | None = None
    downsampling: int = 2
    crop: Sequence[int] | None = None

    def subjects(self, part: str) -> list[Subject]:
        """70% of the patients train, 20% validate and 10% test."""
        require_choice("part", part, PARTS)
        levels = [int(count) for count in np.atleast_1d(self.views)]
        sources: Sequence[Case | int] = range(_PHANTOMS)
        if self.dataset_dir is not None:
            sources = find_cases(self.dataset_dir, levels)
        subjects = [
            Subject(source, views)
            for source in sources
            for views in ([source.views] if isinstance(source, Case) and source.cbct else levels)
        ]
        if part == "all":
            return subjects
        patients = np.random.default_rng(self.seed).permutation(sorted({subject.patient for subject in subjects}))
        if len(patients) < 3:
            raise InputError(f"A split needs 3 patients, but there are {len(patients)}. To score all, pass --part all.")
        test, validation = (max(round(share * len(patients)), 1) for share in (0.1, 0.2))
        chosen = np.split(patients, [test, test + validation])[2 - PARTS.index(part)]
        return [subject for subject in subjects if subject.patient in chosen]

    def sample(self, subject: Subject, draw: int | None = None, device: torch.device | str = "cpu") -> dict[str, Any]:
        """Images (1, i, j, k): "cbct", misaligned "ct", "target" (HU), "mask". 4×4: "affine", the true "alignment".

        Without `draw`, the crop is central and the misalignment is the subject's own, whatever the model.
        """
        random = np.random.default_rng([self.seed, subject.seed, *([] if draw is None else [1, draw])])
        volumes = _volumes(subject, self.voxel_mm, self.downsampling, str(device))
        grid = volumes["target"].grid
        if self.crop is not None:
            spare = np.subtract(grid.shape, self.crop)
            before = np.floor(spare * (0.5 if draw is None else random.random(3))).astype(int)
            grid = grid.padded(-before, before - spare)
        require_size(grid.shape)
        sample = {key: resample(volume, grid).data[None].to(device) for key, volume in volumes.items()}
        sample["affine"] = torch.tensor(grid.voxel_to_world)
        misalign = RandMisalignd("ct", self.alpha_a, couch_mm=self.couch_mm)
        misalign.set_random_state(int(random.integers(2**31)))
        moved = misalign({"ct": MetaTensor(sample["target"], affine=sample["affine"])})
        return sample | {"ct": moved["ct"].as_tensor(), "alignment": moved["alignment"]}


@lru_cache(maxsize=160)
def _volumes(subject: Subject, voxel_mm: float | None, downsampling: int, device: str) -> dict[str, Volume]:
    """Aligned "cbct", "target" and "mask" on the CBCT's downsampled grid; made on `device`, kept on the CPU."""
    source = subject.source
    cbct, ct = source.load() if isinstance(source, Case) else (None, torso_phantom(seed=source))
    ct, grid = ct.to(device), upright((cbct or ct).grid, voxel_mm)
    cbct = roughly_in_hu(cbct.to(device)) if cbct else simulated_cbct(ct, grid, subject.views or 0, subject.seed)
    target = downsampled(ct, grid, downsampling)
    if isinstance(source, Case) and source.mask:
        mask = downsampled(read_volume(source.mask, unit="arbitrary"), grid, downsampling).data > 0.5
    else:
        mask = grown(body_mask(target), np.round(_MASK_MARGIN_MM / target.grid.spacing_mm))
    volumes = {"cbct": downsampled(cbct, grid, downsampling), "target": target, "mask": Volume(mask, target.grid)}
    return {key: volume.to("cpu") for key, volume in volumes.items()}


def simulated_cbct(ct: Volume, grid: Grid, views: int, seed: int) -> Volume:
    """FDK on `grid`, in HU, of a circle with noise, scatter and beam hardening, projected on a grid twice as fine."""
    placement = np.eye(4)
    placement[:3, 3] = grid.center_mm
    trajectory = make_orbit("circle", fitted_scanner(grid), views).moved(placement)
    fine = resample(ct.to_attenuation(), grid.resized(np.multiply(grid.shape, 2)))
    return fdk(acquire(fine, trajectory, _PHYSICS, seed), grid).to_hu()


@dataclass(frozen=True)
class Samples:
    """A map-style data set. With `fresh`, each visit draws a new misalignment from NumPy's global generator."""

    protocol: Protocol
    subjects: Sequence[Subject]
    fresh: bool
    device: torch.device | str = "cpu"

    def __len__(self) -> int:
        return len(self.subjects)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.protocol.sample(self.subjects[index], np.random.randint(2**31) if self.fresh else None, self.device)
