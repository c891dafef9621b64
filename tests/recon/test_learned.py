from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch

from cbctkit.errors import InputError
from cbctkit.geometry import Grid, Scanner, make_orbit
from cbctkit.images import Scan
from cbctkit.metrics import psnr
from cbctkit.projection import Projector
from cbctkit.simulation import Physics, random_object, simulate, torso_phantom
from cbctkit.solvers import tv
from cbctkit.solvers.problem import Problem
from cbctkit.solvers.setup import Setup
from cbctkit.workflows import load_weights
from cbctkit.workflows.muon import Muon
from cbctkit.workflows.pool import Draw
from trajectory_recon.consistency import Wiener
from trajectory_recon.feedback import Feedback
from trajectory_recon.methods import reconstruct
from trajectory_recon.network import UnrolledNetwork, _tile_voxels
from trajectory_recon.stages import Evidence, Examiner, State
from trajectory_recon.tiling import tiles
from trajectory_recon.training.replay import Replay

WEIGHTS = Path(__file__).parents[2] / "bundles" / "trajectory_cbct_recon" / "models" / "model.pt"


@pytest.fixture(scope="module")
def network():
    return load_weights(UnrolledNetwork(), WEIGHTS)


@pytest.fixture(scope="module")
def small():
    return simulate(random_object(Grid.centered(24, 1), 5), orbit="saddle", views=16, physics=Physics(1e4))


@pytest.mark.parametrize("orbit", ["wobble", "dual-circle"])
def test_shipped_weights_beat_tv_on_a_phantom(network, orbit):
    phantom = torso_phantom(Grid.centered((128, 96, 48), 2.8), seed=50)
    scan, truth = simulate(phantom, orbit=orbit, views=24, physics=Physics(3e4), voxel_mm=5.6)
    learned, classical = (
        psnr(each(scan, truth.grid).data, truth.data, data_range=0.06) for each in (network.reconstruct, tv)
    )
    assert learned > max(classical + 0.5, 35)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["learned", "fdk", "cgls", "tv"])
def test_a_gpu_gives_what_the_cpu_does(network, small, method):
    scan, truth = small
    expected, found = (
        reconstruct(scan.to(device), truth.grid, method=method, network=deepcopy(network).to(device)).volume.data.cpu()
        for device in ("cpu", "cuda")
    )
    assert (found - expected).norm() < 0.3 * (expected - truth.data).norm()


def test_no_layer_of_the_shipped_network_is_dead(network, small, least_activity):
    scan, truth = small
    assert least_activity(network, lambda: network.reconstruct(scan, truth.grid)) > 0.002


def test_dense_metal_does_no_more_harm_than_to_tv(network):
    phantom = torso_phantom(Grid.centered((100, 76, 32), 3.6), seed=50).to_attenuation()
    phantom.data[52:57, 28:33, 12:20] = 0.25
    scan, truth = simulate(phantom, views=32, voxel_mm=7.2)
    learned, classical = (psnr(each(scan, truth.grid).data, truth.data) for each in (network.reconstruct, tv))
    assert learned > classical


def test_a_wrong_geometry_blurs_but_invents_nothing(network):
    scan, truth = simulate(torso_phantom(Grid.centered((60, 44, 20), 6), seed=50), views=24, physics=Physics(1e5))
    columns, rows = np.random.default_rng(0).normal(size=(2, 24))
    found = network.reconstruct(Scan(scan.data, scan.trajectory.shifted(columns + 2, rows)), truth.grid)
    assert psnr(found.data, truth.data, data_range=0.06) > 20


def test_result_follows_the_units_of_length_and_attenuation(network, small):
    scan, truth = small
    grow = np.diag([30, 30, 30, 1])
    scaled = network.reconstruct(Scan(scan.data / 5, scan.trajectory.moved(grow)), truth.grid.moved(grow))
    assert psnr(scaled.data * 150, network.reconstruct(scan, truth.grid).data) > 45


@pytest.mark.parametrize("stage", [0, 1])
def test_tiles_leave_no_seams(network, stage, monkeypatch):
    torch.manual_seed(0)
    estimate, change = torch.rand(130, 70, 9), 0.1 * torch.randn(130, 70, 9)
    uncertainty = 0.01 + 0.1 * torch.rand_like(estimate)
    state = State(estimate, uncertainty, estimate.flip(0).half(), change.flip(1).half(), stage)
    evidence = Evidence(state, change, change.flip(0).half(), -torch.rand(3, *estimate.shape).half())
    whole = network.advance(evidence).estimate
    monkeypatch.setenv("CBCTKIT_MEMORY_GB", "0.1")
    tiled = network.advance(evidence).estimate
    assert len(tiles(estimate.shape, _tile_voxels(estimate.device))) > 1
    assert (tiled - whole).abs().max() < 0.02 * (whole - estimate).abs().max()  # bfloat16 rounding


def test_correction_approaches_the_wiener_solution():
    torch.manual_seed(0)
    grid, trajectory = Grid.centered(5, 1), make_orbit("wobble", Scanner((7, 7), 1.5, 20, 30), 8)
    matrix = Projector(grid, trajectory)(torch.eye(125).reshape(-1, 5, 5, 5)).flatten(1).T
    data = matrix @ torch.randn(125) + torch.randn(len(matrix))
    expected = matrix.T @ torch.linalg.solve(matrix @ matrix.T + 4 * torch.eye(len(matrix)), data)
    problem = Problem(grid, trajectory, data.reshape(trajectory.shape), torch.full(trajectory.shape, 8.0))
    found = Wiener(problem)(problem.zeros(), torch.ones(grid.shape), problem.variance, sweeps=3).flatten()
    assert (found - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize("orbit", ["circle", "wobble", "short-scan"])
def test_feedback_shows_what_the_estimate_lacks_at_its_true_contrast(orbit):
    grid = Grid.centered(32, 1)
    blob = torch.exp(-(grid.points() - torch.tensor([4, -3, 1])).square().sum(dim=-1) / 18)
    trajectory = make_orbit(orbit, Scanner((40, 48), 1.5, 100, 150), 64)
    problem = Problem(grid, trajectory, Projector(grid, trajectory)(blob), torch.ones(trajectory.shape))
    image = Feedback(problem)(problem.zeros())
    assert (image - blob).abs().max() < 0.12


def test_a_true_volume_needs_little_correction_at_its_edges():
    scan, truth = simulate(random_object(Grid.centered(32, 1), 2), views=32)
    problem = Problem.of(scan, truth.grid, 1 / 16)
    state, examine = State(16 * truth.data, *[torch.full(truth.grid.shape, 0.05)] * 3), Examiner(problem)
    matched = examine(state).correction.norm()
    examine.sharpening *= 0
    assert matched < 0.7 * examine(state).correction.norm()


def test_training_lowers_the_error_on_one_scene():
    torch.manual_seed(0)
    np.random.seed(0)
    network, scene = UnrolledNetwork(stages=1), Draw([], seed=1)
    objective = Replay(scene_voxels=20**3, batch_voxels=1, steps_per_scan=1000, patch_shapes=[(36, 36, 20)])
    optimizer = Muon(network.parameters(), lr=0.004)
    before = objective(network.eval(), scene)["loss"]
    for _ in range(60):
        objective(network.train(), scene)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert objective(network.eval(), scene)["loss"] < before - 0.2


def test_a_grid_that_cannot_fit_in_memory_is_refused_at_once(network):
    trajectory = make_orbit("circle", Scanner((2000, 2000), 0.15), 2)
    with pytest.raises(InputError, match="does not fit in memory"):
        network.reconstruct(Scan(torch.ones(trajectory.shape), trajectory), Grid.centered(9000, 0.1))


def test_stages_end_when_the_estimate_has_settled(network, small, monkeypatch):
    scan, truth = small
    states, advance = [], network.advance
    monkeypatch.setattr(network, "advance", lambda evidence: states.append(advance(evidence)) or states[-1])
    settled = network.reconstruct(scan, truth.grid)
    assert 2 < len(states) < network.stages
    setup = Setup.of(scan, truth.grid)
    further = setup.volume(advance(Examiner(setup.problem())(states[-1])).estimate)
    start = setup.volume(states[0].start.float())
    before, at_end, after = (psnr(each.data, truth.data) for each in (start, settled, further))
    assert after - at_end < 0.1 * (at_end - before)


def test_impossible_requests_are_refused(small):
    scan, truth = small
    for arguments, message in [
        ({"scan": scan, "method": "fbp"}, "Choose from"),
        ({"scan": scan}, "needs a network"),
        ({"scan": scan[:1], "method": "tv"}, "at least 2 views"),
        ({"scan": scan.with_data(-scan.data.abs()), "method": "tv"}, "no positive line integral"),
        ({"scan": scan, "method": "fdk", "voxel_mm": 1e-3}, "past the limit"),
        ({"scan": scan, "method": "fdk", "grid": Grid.centered(truth.grid.shape, 1, (0, 0, 900))}, "No ray crosses"),
    ]:
        with pytest.raises(InputError, match=message):
            reconstruct(**arguments)
