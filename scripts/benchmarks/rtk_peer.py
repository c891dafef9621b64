"""The CPU beside RTK, on the same threads and data. Orbits turn about y, where RTK has its fast paths."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import itk
import numpy as np
import torch
from stopwatch import Result, seconds

import trajectory_recon
from cbctkit.geometry import LPS_TO_RAS, Grid, Scanner, make_orbit
from cbctkit.images import Scan, Volume
from cbctkit.io import write_scan, write_volume
from cbctkit.metrics import mse
from cbctkit.projection import Projector
from cbctkit.simulation import Physics, acquire, halved, torso_phantom
from cbctkit.solvers import fdk, tv
from cbctkit.workflows import load_weights
from trajectory_recon.network import UnrolledNetwork

_Z_TO_Y = np.array([[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1.0]])
_BOX_MM = 360.0
_IMAGE = itk.Image[itk.F, 3]


class Contest:
    """A noisy scan of the torso phantom, as cbctkit and as RTK hold it."""

    def __init__(self, orbit: str, size: int, views: int) -> None:
        itk.MultiThreaderBase.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
        torso = torso_phantom(Grid.centered(2 * size, _BOX_MM / size / 2)).to_attenuation().data
        self.grid = Grid.centered(size, _BOX_MM / size).moved(LPS_TO_RAS)
        fine = Volume(torso.permute(0, 2, 1).contiguous(), self.grid.resized(2 * size), "1/mm")
        scanner = Scanner((size * 3 // 2,) * 2, 1.5 * _BOX_MM / size)
        self.truth = halved(fine)
        self.scan: Scan = acquire(fine, make_orbit(orbit, scanner, views).moved(_Z_TO_Y), Physics(1e5))
        self.label = f"{orbit}, {size}³, {views} × {scanner.detector_shape[0]}²"
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_scan(self.scan, folder / "scan.mha", folder / "geometry.xml")
            write_volume(self.truth, folder / "truth.mha")
            self.projections, self.volume = itk.imread(folder / "scan.mha"), itk.imread(folder / "truth.mha")
            self._reader = itk.RTK.ThreeDCircularProjectionGeometryXMLFileReader.New(Filename=f"{name}/geometry.xml")
            self._reader.GenerateOutputInformation()

    def run(self, kind: Any, output_like: Any, source: Any, **settings: Any) -> torch.Tensor:
        """The output of an RTK filter that adds to zeros shaped like `output_like`."""
        zeros = itk.RTK.ConstantImageSource[_IMAGE].New()
        zeros.SetInformationFromImage(output_like)
        algorithm = kind.New(Geometry=self._reader.GetOutputObject(), **settings)
        algorithm.SetInput(0, zeros.GetOutput())
        algorithm.SetInput(1, source)
        algorithm.Update()
        return torch.from_numpy(itk.array_view_from_image(algorithm.GetOutput()))

    def solve(self, kind: Any, **settings: Any) -> torch.Tensor:
        return self.run(kind, self.volume, self.projections, **settings).permute(2, 1, 0)


def operators(size: int | None) -> Iterator[Result]:
    for orbit in "circle", "wobble":
        contest = Contest(orbit, size or 192, 60)
        projector, rtk = Projector(contest.grid, contest.scan.trajectory), itk.RTK
        forward = partial(contest.run, rtk.JosephForwardProjectionImageFilter[_IMAGE, _IMAGE], contest.projections)
        jobs: dict[str, Any] = {
            "forward": (partial(forward, contest.volume), partial(projector.forward, contest.truth.data)),
            "forward, with no air to skip": (
                partial(forward, itk.add_image_filter(contest.volume, constant2=0.01)),
                partial(projector.forward, contest.truth.data + 0.01),
            ),
            "exact adjoint": (
                partial(contest.solve, rtk.JosephBackProjectionImageFilter[_IMAGE, _IMAGE]),
                partial(projector.adjoint, contest.scan.data),
            ),
            "whole FDK": (
                partial(contest.solve, rtk.FDKConeBeamReconstructionFilter[_IMAGE, _IMAGE, itk.F]),
                partial(fdk, contest.scan, contest.grid),
            ),
        }
        for job, (theirs, ours) in jobs.items():
            yield f"{job}; {contest.label}", "RTK", seconds(theirs), seconds(ours)


def solvers(size: int | None) -> Iterator[Result]:
    contest = Contest("circle", size or 96, 48)
    network = load_weights(UnrolledNetwork(), Path(trajectory_recon.__file__).parents[1] / "models" / "model.pt")
    plain = itk.RTK.ConjugateGradientConeBeamReconstructionFilter[_IMAGE, _IMAGE, _IMAGE]
    theirs = seconds(partial(contest.solve, plain, NumberOfIterations=20), 2)
    ours = seconds(partial(network.reconstruct, contest.scan, contest.grid), 2)
    yield f"learned; {contest.label}", "RTK, 20 conjugate-gradient iterations", theirs, ours
    yield _tv_to_the_same_error(Contest("circle", size or 64, 32))


def _tv_to_the_same_error(contest: Contest) -> Result:
    """RTK's best error over a few weights of its ADMM solver, and our first iteration count that matches it."""
    admm = partial(contest.solve, itk.RTK.ADMMTotalVariationConeBeamReconstructionFilter[_IMAGE])
    runs = [
        partial(admm, AL_iterations=10, CG_iterations=4, Alpha=alpha, Beta=1000.0) for alpha in (1.0, 3.0, 10.0, 30.0)
    ]
    errors = [mse(run(), contest.truth.data) for run in runs]
    best = int(np.nanargmin(errors))
    for iterations in 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64:
        ours = partial(tv, contest.scan, contest.grid, iterations=iterations)
        if mse(ours().data, contest.truth.data) <= errors[best]:
            return f"TV to the same error; {contest.label}", "RTK, ADMM", seconds(runs[best], 2), seconds(ours, 2)
    raise SystemExit(f"TV did not reach RTK's error of {errors[best]:.3g}.")


def process(scan: Path) -> Iterator[Result]:
    """Whole commands, from start-up to files on disk, on 256³ voxels of 0.15 mm."""
    programs = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as out:
        theirs = [programs / "rtkfdk", "-p", scan, "-r", "projections.mha", "-g", scan / "geometry.xml"]
        theirs += ["-o", f"{out}/rtk.mha", "--spacing", "0.15", "--size", "256"]
        ours = [programs / "cbctkit", "reconstruct", scan / "projections.mha", "--geometry", scan / "geometry.xml"]
        ours += ["--method", "fdk", "--voxel-mm", "0.15", "--out", f"{out}/ours", "--overwrite"]
        times = (seconds(partial(subprocess.run, line, check=True, capture_output=True), 2) for line in (theirs, ours))
        yield "`cbctkit reconstruct --method fdk`, whole process", "`rtkfdk`", next(times), next(times)
