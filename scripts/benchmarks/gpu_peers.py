"""A GPU beside ASTRA and diffct, with all data on the device."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import astra
import numpy as np
import torch
from stopwatch import Result, seconds

from cbctkit.geometry import Grid, Scanner, Trajectory, make_orbit
from cbctkit.images import Scan
from cbctkit.projection import Projector
from cbctkit.solvers import fdk

Jobs = dict[str, Callable[[], object]]
_CHANNELS = 16


def operators(sizes: Sequence[int]) -> Iterator[Result]:
    for size in sizes:
        for orbit in "circle", "wobble":
            grid, views = Grid.centered(size, 1.0), size * 45 // 32
            trajectory = make_orbit(orbit, Scanner((size * 3 // 2,) * 2, 1.5, 3 * size, 4.5 * size), views)
            ours = _ours(grid, trajectory)
            for peer, make_jobs in ("ASTRA", _astra), ("diffct", _diffct):
                for job, theirs in make_jobs(grid, trajectory).items():
                    if job in ours and (orbit == "circle" or job != "whole FDK"):
                        label = f"{job}; {orbit}, {size}³, {views} × {size * 3 // 2}²"
                        yield label, peer, seconds(theirs, 4), seconds(ours[job], 4)


def _ours(grid: Grid, trajectory: Trajectory) -> Jobs:
    projector = Projector(grid, trajectory)
    volume, projections = torch.rand(grid.shape, device="cuda"), torch.rand(trajectory.shape, device="cuda")
    jobs: Jobs = {
        "forward": partial(projector.forward, volume),
        "back": partial(projector.backproject, projections),
        "exact adjoint": partial(projector.adjoint, projections),
        "forward and adjoint (one CGLS step)": lambda: projector.adjoint(projector(volume)),
        "whole FDK": partial(fdk, Scan(projector(volume), trajectory), grid),
    }
    if grid.shape[0] <= 256:
        jobs["back, 16 channels"] = partial(projector.backproject, projections.repeat(_CHANNELS, 1, 1, 1))
    return jobs


def _astra(grid: Grid, trajectory: Trajectory) -> Jobs:
    views, rows, columns = trajectory.shape
    geometry = astra.create_proj_geom("cone_vec", rows, columns, np.array(trajectory.vectors).reshape(views, 12))
    box = astra.create_vol_geom(*grid.shape)
    projector = astra.create_projector("cuda3d", geometry, box)
    volume, projections = torch.rand(grid.shape, device="cuda"), torch.rand((rows, views, columns), device="cuda")
    forward = partial(astra.projector3d.direct_FP, projector, volume, out=torch.empty_like(projections))
    back = partial(astra.projector3d.direct_BP, projector, projections, out=torch.empty_like(volume))
    settings = {
        "type": "FDK_CUDA",
        "ProjectionDataId": astra.data3d.link("-sino", geometry, projections),
        "ReconstructionDataId": astra.data3d.link("-vol", box, volume),
    }
    return {
        "forward": forward,
        "whole FDK": partial(astra.algorithm.run, astra.algorithm.create(settings)),
        "back": back,
        "forward and adjoint (one CGLS step)": lambda: (forward(), back()),
        "back, 16 channels": lambda: [back() for _ in range(_CHANNELS)],
    }


def _diffct(grid: Grid, trajectory: Trajectory, device: str = "cuda") -> Jobs:
    vars(np).setdefault("row_stack", np.vstack)  # diffct's CUDA compiler still imports it
    import diffct

    pixel_mm = float(trajectory.pixel_mm[0])
    vectors = torch.tensor(trajectory.vectors / [[1], [1], [pixel_mm], [pixel_mm]], dtype=torch.float32, device=device)
    frames = tuple(each.contiguous() for each in vectors.unbind(1))
    projector = diffct.Projector(frames, grid.shape, trajectory.detector_shape[::-1], detector_spacing=pixel_mm)
    volume = torch.rand(grid.shape, device=device)
    projections = projector.project(volume)
    angles = torch.arange(len(trajectory), device=device) * (2 * torch.pi / len(trajectory))
    return {
        "forward": partial(projector.project, volume),
        "exact adjoint": partial(projector.backproject, projections),
        "forward and adjoint (one CGLS step)": lambda: projector.backproject(projector.project(volume)),
        "whole FDK": partial(diffct.fdk, projections, frames, grid.shape, angles, detector_spacing=pixel_mm),
    }
