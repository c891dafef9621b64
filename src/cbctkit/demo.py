"""The whole chain on the built-in phantom: projections, CBCT, synthetic CT and one report."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from cbctkit.geometry import Grid
from cbctkit.images import Volume, resample
from cbctkit.io import output_folder, read_volume, write_volume
from cbctkit.metrics import mae
from cbctkit.reports import Planes, Summary, write_report, write_result
from cbctkit.simulation import Physics, simulate, torso_phantom
from cbctkit.workflows.jobs import SUMMARY_FILES
from cbctkit.workflows.simulating import SIMULATION_FILES, write_simulation
from sct_fusion.hosting.job import SynthesisJob
from trajectory_recon.hosting.job import ReconstructionJob

_GRID = Grid.centered((144, 108, 64), 2.5)
_PHYSICS = Physics(photons=5e4, electronic_noise=5, scatter=0.05, beam_hardening=0.1)
_PRODUCTS = (*SIMULATION_FILES, "planning_ct.nii.gz", *ReconstructionJob.products, *SynthesisJob.products)


def demo(output_dir: str | Path, *, device: str | None = None, overwrite: bool = False) -> Summary:
    """Scan the phantom along a wobbling orbit, and fuse the reconstruction with its CT of another day."""
    with output_folder(output_dir, overwrite=overwrite, names=_PRODUCTS + SUMMARY_FILES) as folder:
        write_simulation(*simulate(torso_phantom(_GRID, day=1), orbit="wobble", views=96, physics=_PHYSICS), folder)
        write_volume(_planning_ct(), folder / "planning_ct.nii.gz")
        scan = dict(zip(("projections", "geometry", "like"), (folder / name for name in SIMULATION_FILES), strict=True))
        reconstruction = ReconstructionJob(device=device).summarize(scan, folder)
        pair = {"cbct": folder / "volume.nii.gz", "planning_ct": folder / "planning_ct.nii.gz"}
        synthesis = SynthesisJob(device=device).summarize(pair, folder)
        overview = _against_truth(folder)
        write_report([overview, reconstruction, synthesis], folder)
        steps = {"reconstruction": reconstruction.record(), "synthesis": synthesis.record()}
        write_result(overview.record() | steps, folder)
    return overview


def _planning_ct() -> Volume:
    """A longer scan of the same patient, who lay a little differently."""
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_euler("xz", (2, -3), degrees=True).as_matrix(), (8, -5, 12)
    phantom = torso_phantom(day=0)
    return Volume(phantom.data, phantom.grid.moved(pose), "HU")


def _against_truth(folder: Path) -> Summary:
    names = {"Truth": "truth", "Planning CT": "planning_ct", "CBCT": "volume", "Synthetic CT": "sct"}
    images = {
        title: resample(read_volume(folder / f"{name}.nii.gz", unit="HU"), _GRID) for title, name in names.items()
    }
    truth, planes = images["Truth"].data, Planes(_GRID)
    errors = {title: mae(images[title].data, truth, truth > -500) for title in list(images)[1:]}
    return Summary(
        title="Demo: a built-in phantom, from projections to a synthetic CT",
        method="learned",
        measurements={"mean absolute error in tissue, HU": errors},
        figures=[planes.figure(title, "From -500 to 500 HU.", image, (-500, 500)) for title, image in images.items()],
    )
