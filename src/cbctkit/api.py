"""The Python API: `reconstruct`, `synthesize` and `simulate` work in memory; the rest works on files."""

from pathlib import Path

import torch

from cbctkit.demo import demo
from cbctkit.geometry import Grid
from cbctkit.images import Scan, Volume
from cbctkit.simulation import simulate
from cbctkit.workflows.packing import pack_bundles
from cbctkit.workflows.simulating import simulate_files
from sct_fusion.hosting.job import SynthesisJob
from sct_fusion.methods import Synthesis
from trajectory_recon.hosting.job import ReconstructionJob
from trajectory_recon.methods import Reconstruction

__all__ = [
    "ReconstructionJob",
    "SynthesisJob",
    "demo",
    "pack",
    "reconstruct",
    "simulate",
    "simulate_files",
    "synthesize",
]


def reconstruct(
    scan: Scan,
    grid: Grid | None = None,
    *,
    method: str = "learned",
    voxel_mm: float | None = None,
    calibrate: bool = False,
    weights: str | Path | None = None,
    device: str | torch.device | None = None,
) -> Reconstruction:
    """Attenuation per mm on `grid`, which by default follows from the scan. Methods: learned, fdk, cgls, tv."""
    job = ReconstructionJob(method=method, voxel_mm=voxel_mm, calibrate=calibrate, weights=weights, device=device)
    return job.compute(scan, grid)


def synthesize(
    cbct: Volume,
    planning_ct: Volume | None = None,
    *,
    method: str = "learned",
    affine: bool = False,
    stiffness: float = 1.0,
    weights: str | Path | None = None,
    device: str | torch.device | None = None,
) -> Synthesis:
    """The CBCT's anatomy in HU, on its lattice. Methods: learned, corrected-cbct, deformed-ct."""
    job = SynthesisJob(method=method, affine=affine, stiffness=stiffness, weights=weights, device=device)
    return job.compute(cbct, planning_ct)


def pack(output_dir: str | Path, *, overwrite: bool = False) -> list[Path]:
    """Write both bundles as self-contained zip archives."""
    return pack_bundles([SynthesisJob.bundle_root, ReconstructionJob.bundle_root], output_dir, overwrite=overwrite)
