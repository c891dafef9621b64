import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from cbctkit import solvers
from cbctkit.geometry import Gantry, Grid, Scanner, Trajectory, make_orbit
from cbctkit.images import Scan, Volume
from cbctkit.metrics import mse
from cbctkit.simulation import Physics, acquire, random_object, simulate, torso_phantom
from cbctkit.solvers.noise import ray_variance

WATER = 0.02
SCANNER = Scanner((40, 64), 3.0, 300, 450)
GRID = Grid.centered((40, 40, 12), 2.5)


def cylinder_scan(trajectory, radius_mm=45.0, center_mm=(4.0, -3.0)):
    """Exact line integrals through an endless water cylinder along z."""
    row, column = np.indices(trajectory.detector_shape)
    rays = np.einsum("vab,rcb->vrca", trajectory.pixel_to_ray, np.stack([column, row, np.ones_like(row)], axis=-1))
    x, y = np.moveaxis((center_mm - trajectory.sources[:, :2])[:, None, None], -1, 0)
    flat = np.linalg.norm(rays[..., :2], axis=-1)
    miss = (x * rays[..., 1] - y * rays[..., 0]) / flat
    chords = 2 * np.sqrt(np.maximum(radius_mm**2 - miss**2, 0)) * np.linalg.norm(rays, axis=-1) / flat
    return Scan(torch.tensor(WATER * chords), trajectory)


def worst_error(volume, within_mm=38.0, center_mm=(4.0, -3.0)):
    inside = (volume.grid.points()[..., :2] - torch.tensor(center_mm)).norm(dim=-1) < within_mm
    return float((volume.data[inside] / WATER - 1).abs().max())


CIRCLES = {
    "circle": make_orbit("circle", SCANNER, 120),
    "backwards from 77°": SCANNER.at(77 - np.arange(120) * 3),
    "first view repeated": SCANNER.at(np.linspace(0, 360, 121)),
    "two turns": SCANNER.at(np.arange(240) * 3),
    "uneven angles": SCANNER.at(np.arange(180) * 2 + 20 * np.sin(np.radians(np.arange(180) * 4))),
    "short scan": make_orbit("short-scan", SCANNER, 120),
    "short scan backwards": make_orbit("short-scan", SCANNER, 120)[::-1],
    "three quarters": SCANNER.at(np.arange(135) * 2),
    "slight offset": make_orbit("offset-detector", SCANNER, 120, offset=0.06),
    "offset left": make_orbit("offset-detector", Scanner((40, 44), 3.0, 300, 450), 120, offset=0.25),
    "offset right": make_orbit("offset-detector", Scanner((40, 44), 3.0, 300, 450), 120, offset=-0.42),
    "transposed": make_orbit("short-scan", SCANNER, 120).transposed(),
    "mirrored columns": Trajectory((40, 64), make_orbit("short-scan", SCANNER, 120).vectors * [[1], [1], [-1], [1]]),
    "virtual detector": make_orbit("circle", Scanner((40, 64), 2.0, 300, 300), 120),
}


@pytest.mark.parametrize("name", CIRCLES)
def test_fdk_makes_a_cylinder_flat(name):
    assert worst_error(solvers.fdk(cylinder_scan(CIRCLES[name]), GRID, window="hann")) < 0.02
    assert solvers.fdk_check(CIRCLES[name]).passed


def test_fdk_on_unequal_voxels_and_in_any_frame_and_length_unit():
    scan, grid = cylinder_scan(CIRCLES["short scan"]), Grid.centered((50, 33, 6), (2, 3, 4.5))
    expected = solvers.fdk(scan, grid)
    assert worst_error(expected) < 0.03
    pose = np.eye(4)
    pose[:3] = np.column_stack([0.001 * Rotation.from_rotvec((1, 2, 0.5)).as_matrix(), (3, -1, 2)])
    found = solvers.fdk(Scan(scan.data, scan.trajectory.moved(pose)), grid.moved(pose))
    assert torch.allclose(found.data / 1000, expected.data, atol=2e-5)


def test_fdk_continues_truncated_rows_and_the_outside_is_cleared():
    scan, grid = cylinder_scan(CIRCLES["circle"], 85, (0.0, 0.0)), Grid.centered((64, 64, 4), 2.5)
    volume = solvers.fdk(scan, grid)
    assert worst_error(volume, 58, (0.0, 0.0)) < 0.05
    radii = grid.points()[..., :2].norm(dim=-1)
    cleared = solvers.within_field(volume, scan).data
    assert not cleared[radii > 63].any() and cleared[radii < 62].all()


@pytest.mark.parametrize(("orbit", "cause"), [("wobble", "15°"), ("helix", "plane"), ("limited-arc", "arc spans 13")])
def test_fdk_says_when_the_orbit_does_not_suit_it(orbit, cause):
    check = solvers.fdk_check(make_orbit(orbit, SCANNER, 60))
    assert not check.passed and cause in check.message


def test_fdk_of_exactly_half_a_turn_is_finite_and_flagged():
    scan = cylinder_scan(SCANNER.at(np.linspace(0, 180, 100)))
    assert worst_error(solvers.fdk(scan, GRID), 20) < 0.15  # some lines are not measured at all
    assert not solvers.fdk_check(scan.trajectory).passed


def test_default_grid_is_the_field_of_view():
    grid = solvers.default_grid(make_orbit("offset-detector", SCANNER, 30, offset=0.25))
    assert np.allclose(grid.spacing_mm, 2) and np.allclose(grid.center_mm, 0, atol=0.01)
    assert np.allclose(grid.size_mm, (183, 183, 80), atol=2)
    seen = solvers.coverage(CIRCLES["circle"], Grid.centered((1, 1, 5), 30)).data
    assert seen.flatten().tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("solver", [solvers.cgls, solvers.tv])
@pytest.mark.parametrize("orbit", ["circle", "wobble", "offset-detector"])
def test_objects_longer_than_the_grid_do_no_harm(solver, orbit):
    volume = solver(cylinder_scan(make_orbit(orbit, SCANNER, 48)), Grid.centered((28, 28, 6), 4))
    inside = volume.data[9:20, 8:19]
    assert torch.allclose(inside.mean(dim=(0, 1)), torch.tensor(WATER), rtol=0.015)
    assert inside.std() < 0.05 * WATER


def test_a_grid_far_smaller_than_the_object():
    scan = cylinder_scan(make_orbit("circle", Scanner((160, 160), 1.2, 300, 450), 12))
    volume = solvers.tv(scan, Grid.centered(12, 0.5), iterations=3)
    assert float(volume.data.mean()) == pytest.approx(WATER, rel=0.05)


@pytest.fixture(scope="module")
def sparse():
    return simulate(torso_phantom(Grid.centered((48, 36, 20), 7.5)), orbit="wobble", views=20, physics=Physics(3e4))


def test_tv_beats_cgls_which_beats_fdk(sparse):
    scan, truth = sparse
    tv, cgls, fdk = (solver(scan, truth.grid).data for solver in (solvers.tv, solvers.cgls, solvers.fdk))
    assert mse(tv, truth.data) < 0.6 * mse(cgls, truth.data) < 0.3 * mse(fdk, truth.data)
    assert tv.min() >= 0


def test_tv_needs_no_setting_for_another_scale(sparse):
    scan, truth = sparse
    shrink = np.diag([0.01, 0.01, 0.01, 1])
    scaled = solvers.tv(Scan(scan.data * 7, scan.trajectory.moved(shrink)), truth.grid.moved(shrink), iterations=8)
    assert torch.allclose(scaled.data / 700, solvers.tv(scan, truth.grid, iterations=8).data, atol=2e-4)


def test_noise_is_measured_from_the_data():
    clean = cylinder_scan(CIRCLES["circle"]).data
    noisy = -(torch.poisson(2000 * (-clean).exp(), torch.Generator().manual_seed(0)) / 2000).log()
    ratio = ray_variance(noisy).float() / (clean.exp() / 2000)
    assert 0.75 < ratio[clean > 1.5].median() < 1.3 and 0.75 < ratio[clean == 0].median() < 1.4


def test_negated_angles_are_reported(sparse):
    truth = sparse[1]
    scanner, angles = Scanner((24, 56), 12, 800, 1200), np.arange(32) * 11.25
    scan = acquire(truth, scanner.at(angles))
    assert solvers.agreement_check(scan).passed
    check = solvers.agreement_check(Scan(scan.data, scanner.at(-angles)))
    assert not check.passed and "angles negated" in check.message
    shuffled = scan.with_data(scan.data[torch.randperm(32, generator=torch.Generator().manual_seed(0))])
    assert not solvers.agreement_check(shuffled).passed


def test_a_spoilt_view_stands_out_in_the_residuals(sparse):
    scan, truth = sparse
    data = scan.data.clone()
    data[7] = data[7].roll(3, dims=1)
    residuals = solvers.view_residuals(scan.with_data(data), truth)
    assert residuals.pop(7) > 2 * max(residuals.values())


@pytest.mark.parametrize("transposed", [False, True])
def test_calibration_finds_offset_tilt_and_jitter(transposed):
    nominal = make_orbit("circle", Scanner((40, 44), 1.5, 120, 180), 32)
    angles = Gantry(nominal).angles_rad
    shifts = np.column_stack([2 + np.sin(7 * angles), np.cos(5 * angles)])  # unlike any movement of the object
    vectors = nominal.shifted(*shifts.T).vectors.copy()
    turn = Rotation.from_euler("z", -1.5, degrees=True).as_matrix()[:2, :2]
    vectors[:, 2:] = turn @ vectors[:, 2:]
    actual = Trajectory(nominal.detector_shape, vectors)
    solid = random_object(Grid.centered(64, 0.5), seed=3)
    if transposed:
        actual, nominal = actual.transposed(), nominal.transposed()
    found = solvers.calibrate(Scan(acquire(solid, actual, Physics(1e5)).data, nominal))
    assert np.abs(found.trajectory.pixel_to_ray[:, :, 2] - actual.pixel_to_ray[:, :, 2]).max() < 0.4 * 1.5
    assert abs(found.tilt_deg) == pytest.approx(1.5, abs=0.3)
    assert found.offset_px[int(transposed)] == pytest.approx(2, abs=0.1)


def test_an_empty_scan_gives_an_empty_volume():
    scan = Scan(torch.zeros(8, 40, 64), CIRCLES["circle"][::15])
    for solver in solvers.fdk, solvers.cgls, solvers.tv:
        result = solver(scan, Grid.centered(10, 8))
        assert isinstance(result, Volume) and not result.data.any()
