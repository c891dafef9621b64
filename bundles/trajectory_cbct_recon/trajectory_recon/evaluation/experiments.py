"""Each experiment takes the rivals and gives rows of scores for one case."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from cbctkit import solvers
from cbctkit.geometry import Grid, make_orbit
from cbctkit.images import WATER_PER_MM, Scan, Volume, resample, second_difference
from cbctkit.io import read_scan
from cbctkit.metrics import mse, psnr, ssim
from cbctkit.projection import Projector
from cbctkit.simulation import Physics, acquire, fitted_scanner, halved, simulate
from cbctkit.simulation.shapes import ellipsoid_depth, inside
from cbctkit.workflows.runs import Row
from trajectory_recon.evaluation.rivals import Rivals
from trajectory_recon.paper.protocol import MATERIAL_PER_MM, Protocol
from trajectory_recon.sources import Source, read_ct
from trajectory_recon.stages import projector_blur

SETTINGS = {  # orbit, views, photons per pixel
    "circle": ("circle", 32, 1e5),
    "wobble": ("wobble", 32, 1e5),
    "saddle": ("saddle", 48, 1e5),
    "helix": ("helix", 48, 1e5),
    "limited arc": ("limited-arc", 48, 1e5),
    "low dose": ("circle", 96, 5e3),
    "unseen orbit": ("circle-plus-line", 40, 1e5),
    "full and clean": ("circle", 200, None),
}
_RANGE_PER_MM = 3 * WATER_PER_MM  # 3,000 HU
_LESION_MM, _LESION_HU, _LESIONS = 6.0, 100.0, 24


def simulated(rivals: Rivals, *, source: Source, setting: str, width: int) -> Iterator[Row]:
    """A CT on `width` voxels across, scanned in one of `SETTINGS`."""
    orbit, views, photons = SETTINGS[setting]
    ct = read_ct(source).to(rivals.device)
    scan, truth = simulate(ct, orbit=orbit, views=views, physics=Physics(photons), voxel_mm=_voxel_mm(ct, width))
    for method, volume in rivals(scan, truth.grid):
        yield {"method": method} | _scores(volume, truth)


def lesions(rivals: Rivals, *, source: Source, width: int) -> Iterator[Row]:
    """The share of their contrast that small lesions in uniform soft tissue keep, in a slab seen from 96 views."""
    ct = read_ct(source).to(rivals.device)
    grid = Grid.centered((2 * width, 2 * width, 16), _voxel_mm(ct, 2 * width), ct.grid.center_mm)
    fine = resample(ct, grid.resized(np.multiply(grid.shape, 2)))
    centers_mm = _uniform_places(halved(fine))
    if not centers_mm:
        return
    points = fine.grid.points(rivals.device).movedim(-1, 0)
    depth = torch.stack([ellipsoid_depth(points, center, _LESION_MM / 2) for center in centers_mm]).amax(dim=0)
    fine = fine.with_data(fine.data + inside(depth, fine.grid.spacing_mm[0]) * _LESION_HU / 1000 * WATER_PER_MM)
    depth, truth = halved(fine.with_data(depth)).data, halved(fine)
    core, ring = depth > 0, (depth < -2) & (depth > -5)
    placement = np.eye(4)
    placement[:3, 3] = grid.center_mm
    scan = acquire(fine, make_orbit("circle", fitted_scanner(grid), 96).moved(placement), Physics(1e5))
    for method, volume in rivals(scan, grid):
        found, true = (float(each.data[core].mean() - each.data[ring].mean()) for each in (volume, truth))
        yield {"method": method, "contrast_kept": found / true, **_scores(volume, truth)}


def miscalibrated(rivals: Rivals, *, source: Source, width: int) -> Iterator[Row]:
    """The network on a wobble whose geometry is off by 2 px sideways and by 1 px in each view.

    The part of the jitter that equals a movement of the patient is removed, since no data can reveal it.
    """
    ct = read_ct(source).to(rivals.device)
    scan, truth = simulate(ct, orbit="wobble", views=48, physics=Physics(1e5), voxel_mm=_voxel_mm(ct, width))
    jitter = solvers.without_translation(np.random.default_rng(0).normal(size=(len(scan), 2)), scan.trajectory)
    wrong = Scan(scan.data, scan.trajectory.shifted(jitter[:, 0] + 2, jitter[:, 1]))
    mended = Scan(scan.data, solvers.calibrate(wrong).trajectory)
    for method, each in {"true geometry": scan, "wrong geometry": wrong, "calibrated": mended}.items():
        yield {"method": method} | _scores(rivals.network.reconstruct(each, truth.grid), truth)


def objects(rivals: Rivals, *, seed: int, protocol: Protocol) -> Iterator[Row]:
    """A procedural object under the protocol of Blum et al., scored as the paper's variant is."""
    scan, truth = protocol.scan(seed, device=rivals.device)
    reference = truth.data / MATERIAL_PER_MM
    for method, volume in rivals(scan, truth.grid):
        image = volume.data / MATERIAL_PER_MM
        scores = {score.__name__: score(image, reference, data_range=2.0) for score in (psnr, ssim)}
        yield {"method": method, "mse": mse(image, reference), **scores}


def measured(rivals: Rivals, *, folder: Path, views: int, width: int) -> Iterator[Row]:
    """How well a volume made from a few views of a real scan predicts the views left out (RMS line integral).

    Each volume is projected as it is, and also with the projector's own blur undone, as suits a volume of voxel means.
    """
    scan = read_scan(folder / "projections.mha", folder / "geometry.xml").to(rivals.device)
    scan = scan.binned(*[max(round(scan.data.shape[2] / width), 1)] * 2)
    used = np.linspace(0, len(scan) - 1, views, endpoint=False).round().astype(int)
    unused = scan[np.setdiff1d(np.arange(len(scan) - 1), used)]  # the last view may repeat the first
    for method, volume in rivals(scan[used], solvers.default_grid(scan.trajectory)):
        sharpened = volume.data - second_difference(volume.data, projector_blur(pixel_voxels=1))
        predictions = Projector(volume.grid, unused.trajectory)(torch.stack([volume.data, sharpened]))
        plain, unblurred = (mse(predicted, unused.data) ** 0.5 for predicted in predictions)
        yield {"method": method, "unused_views_rms": plain, "unblurred_rms": unblurred}


def _voxel_mm(ct: Volume, width: int) -> float:
    return float(ct.grid.size_mm[:2].max() / width)


def _scores(volume: Volume, truth: Volume) -> dict[str, float]:
    return {score.__name__: score(volume.data, truth.data, data_range=_RANGE_PER_MM) for score in (psnr, ssim)}


def _uniform_places(volume: Volume) -> list[np.ndarray]:
    """World points, well apart, whose surroundings are all soft tissue."""
    tissue = ((volume.to_hu().data - 50).abs() < 110).float()
    clear = F.avg_pool3d(tissue[None], 7, 1, 3)[0] > 0.999
    candidates = np.random.default_rng(0).permutation(volume.grid.points()[clear.cpu()].numpy())
    places: list[np.ndarray] = []
    while len(candidates) and len(places) < _LESIONS:
        places.append(candidates[0])
        candidates = candidates[np.linalg.norm(candidates - candidates[0], axis=1) > 3 * _LESION_MM]
    return places
