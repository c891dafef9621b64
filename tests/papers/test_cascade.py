import csv

import numpy as np
import pytest
import torch

from cbctkit.errors import InputError
from cbctkit.geometry import Gantry, Grid
from cbctkit.io import read_volume, write_scan, write_volume
from cbctkit.projection import Projector
from trajectory_recon.paper.network import REDUCTIONS, Backprojection, Cascade, reduced
from trajectory_recon.paper.protocol import Protocol

WIDTHS = [8, 8, 8, 8, 8]


def awake_cascade():
    torch.manual_seed(0)
    network = Cascade(WIDTHS).eval()
    for stage in (network.prenet, network.reconet, network.postnet):
        torch.nn.init.normal_(stage.last.weight)
    return network


def batch_of(protocol, seeds):
    scans = [protocol.scan(seed)[0] for seed in seeds]
    return torch.stack([scan.data for scan in scans]), torch.tensor(
        np.stack([scan.trajectory.vectors for scan in scans])
    )


def test_the_orbit_is_the_papers():
    trajectory = Protocol(size=16, views=16).scan(0)[0].trajectory
    np.testing.assert_allclose(np.linalg.norm(trajectory.sources[:, :2], axis=1), [150] * 8 + [160] * 8)
    np.testing.assert_allclose(trajectory.sources[:, 2], [-10] * 8 + [10] * 8)
    np.testing.assert_allclose(trajectory.source_detector_mm, 600)


@pytest.mark.parametrize("factor", REDUCTIONS)
def test_each_scale_keeps_the_level(factor):
    trajectory, grid = Protocol(size=34, views=35).scan(0)[0].trajectory, Grid.centered(33, 1.5)
    coarse = reduced(trajectory, factor)
    assert coarse.shape == (35 // factor, 51 // factor, 34 // factor)
    assert Gantry(coarse).pixel_mm == pytest.approx(factor * Gantry(trajectory).pixel_mm, rel=0.05)
    volume = Backprojection(grid, [trajectory], factor, "native")(torch.full((1, 2, *coarse.shape), 3.0))
    torch.testing.assert_close(volume, torch.full((1, 2, *[33 // factor] * 3), 3.0))


def test_pooled_projections_land_on_the_pooled_object():
    protocol = Protocol(size=32, views=32)
    trajectory, grid = protocol.scan(0)[0].trajectory, protocol.grid
    ball = ((grid.points() - torch.tensor([12.0, -12.0, 4.0])).norm(dim=-1) < 5).float()
    pooled = torch.nn.functional.avg_pool3d(Projector(grid, trajectory)(ball)[None, None], 4)
    volume = Backprojection(grid, [trajectory], 4, "native")(pooled)
    assert grid.resized(8).points().flatten(0, 2)[volume.argmax()].tolist() == [12, -12, 4]


def test_gradients_reach_every_stage_and_scale():
    network, protocol = awake_cascade(), Protocol(size=32, views=16)
    network.train()(*batch_of(protocol, (0, 1)), protocol.grid)["PostNet"].square().mean().backward()
    assert [name for name, weight in network.named_parameters() if not weight.grad.any()] == []


def test_each_sample_uses_its_own_geometry():
    network, protocol = awake_cascade(), Protocol(size=16, views=16, orbit="random")
    projections, vectors = batch_of(protocol, (0, 1))
    together, alone, swapped = (
        network(projections[part], each, protocol.grid)["PostNet"][-1]
        for part, each in ((slice(2), vectors), (slice(1, 2), vectors[1:]), (slice(1, 2), vectors[:1]))
    )
    assert (together - alone).abs().max() < 0.01 * (swapped - alone).abs().max()
    with pytest.raises(InputError, match="at least 16"):
        network(projections[:, :8], vectors[:, :8], protocol.grid)


def test_the_cascade_learns_evaluates_and_infers(run_variant, tmp_path):
    bundle, shared = ("trajectory_cbct_recon", {"size": 16, "views": 16, "widths": WIDTHS})
    scan, truth = Protocol(size=16, views=16).scan(0)
    for name in "abc":  # one object, as training, validation and test case
        write_volume(truth.to_hu(2 / 64), tmp_path / "objects" / f"{name}.nii")
    budget = {"epochs": 1, "objects_per_epoch": 100, "batch_size": 2, "learning_rate": 0.01, "schedule": "cosine"}
    weights = str(run_variant(bundle, "train", "paper_cascade", dataset_dir="objects", **shared, **budget) / "best.pt")
    scores = run_variant(bundle, "evaluate", "paper_cascade", dataset_dir="objects", weights=weights, **shared)
    with (scores / "cases.csv").open() as file:
        errors = {row["method"]: float(row["mse"]) for row in csv.DictReader(file)}
    blank = float((truth.data * 32).square().mean())
    assert list(errors) == ["FBP", "PreNet", "RecoNet", "PostNet"] and (scores / "violin.png").exists()
    assert max(errors.values()) < 0.7 * blank and errors["PostNet"] < 0.2 * blank

    write_scan(scan, "p.mha", "g.xml"), write_volume(truth, "truth.nii")
    files = {"projections": "p.mha", "geometry": "g.xml", "like": "truth.nii"}
    folder = run_variant(bundle, "inference", "paper_cascade", weights=weights, widths=WIDTHS, **files)
    assert ((read_volume(folder / "volume.nii.gz").data - truth.data) * 32).square().mean() < 0.3 * blank
