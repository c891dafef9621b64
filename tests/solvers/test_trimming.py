import math

import numpy as np
import pytest
import torch

from cbctkit import solvers
from cbctkit.geometry import ORBITS, Grid, Scanner, Trajectory, make_orbit
from cbctkit.images import Scan, Volume, resample
from cbctkit.simulation import Physics, acquire, fitted_scanner, random_object, simulate
from cbctkit.solvers.hull import trimmed
from cbctkit.solvers.setup import Setup

WATER = 0.02
GRID = Grid.centered((64, 64, 32), 4.0)
EXTRAS = {
    "nothing": ((0, 0, 0), 0),
    "a marker of one voxel": ((52, 30, 16), WATER),
    "a sheet like 1.2 mm of water": ((slice(10, 54), 46, slice(8, 24)), 0.3 * WATER),
    "foam": ((slice(24, 40), slice(44, 54), slice(8, 24)), 0.03 * WATER),
}


def body_with(extra):
    data = WATER * ((GRID.points() / torch.tensor([55, 35, 40])).norm(dim=-1) < 1)
    place, value = EXTRAS[extra]
    data[place] = value
    return Volume(data, GRID, "1/mm")


def scan_of(volume, orbit="circle", photons=1e5):
    return acquire(volume, make_orbit(orbit, fitted_scanner(GRID), 48), Physics(photons))


def holds(box, volume):
    inside = resample(Volume(torch.ones(box.shape), box), volume.grid).data > 0.99
    return bool(inside[volume.data > 0].all())


@pytest.mark.parametrize("orbit", ORBITS)
def test_air_is_left_out_on_every_orbit(orbit):
    body = body_with("nothing")
    box = trimmed(GRID, scan_of(body, orbit))
    assert holds(box, body) and math.prod(box.shape) < 0.6 * math.prod(GRID.shape)


@pytest.mark.parametrize("photons", [None, 1e5, 3e3])
@pytest.mark.parametrize("extra", list(EXTRAS)[1:])
def test_faint_things_beside_the_body_stay_in(extra, photons):
    body = body_with(extra)
    assert holds(trimmed(GRID, scan_of(body, photons=photons)), body)


def test_a_speck_far_smaller_than_the_hulls_voxels_stays_in():
    grid = Grid.centered(160, 1.0)
    data = WATER * (grid.points().norm(dim=-1) < 30)
    data[140, 80, 80] = 4 * WATER
    body = Volume(data, grid, "1/mm")
    assert holds(trimmed(grid, acquire(body, make_orbit("circle", fitted_scanner(grid), 16), Physics(1e6))), body)


def test_a_detector_of_one_row_is_enough():
    body = body_with("nothing")
    scan = acquire(body, make_orbit("circle", Scanner((1, 96), 6.0), 48), Physics(1e5))
    plane = Grid.centered((64, 64, 1), 4.0)
    box = trimmed(plane, scan)
    assert holds(box, resample(body, plane)) and box.shape[1] < 40


@pytest.mark.parametrize("lost", [slice(None), slice(None, 30)], ids=["whole", "in part"])
def test_lost_frames_cut_nothing_off(lost):
    body = body_with("nothing")
    scan = scan_of(body)
    scan.data[:6, :, lost] = 0
    assert holds(trimmed(GRID, scan), body)


def test_haze_keeps_the_whole_grid():
    scan = scan_of(body_with("nothing"))
    assert trimmed(GRID, scan.with_data(scan.data + 0.02)).matches(GRID)


def test_the_result_fills_the_grid_that_was_asked_for():
    body = body_with("a marker of one voxel")
    volume = solvers.tv(scan_of(body), GRID)
    assert volume.grid.matches(GRID) and (volume.data - body.data).abs().mean() < 0.005 * WATER
    assert volume.data[EXTRAS["a marker of one voxel"][0]] > 0.2 * WATER


@pytest.mark.parametrize("seed", range(4))
def test_rounding_in_a_geometry_file_does_not_change_the_working_grid(seed):
    scan, _ = simulate(random_object(Grid.centered((28, 24, 20), 2.0, (9, -5, 3)), seed=seed), views=40)
    random, shapes = np.random.default_rng(0), set()
    for _ in range(4):
        rounded = Trajectory(scan.data.shape[1:], scan.trajectory.vectors * random.normal(1, 1e-8, (40, 4, 3)))
        shapes.add(Setup.of(Scan(scan.data, rounded), solvers.default_grid(rounded)).working_grid.shape)
    assert len(shapes) == 1
