import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from cbctkit.errors import InputError
from cbctkit.geometry import ORBITS, Grid, Scanner, Trajectory, make_orbit
from cbctkit.projection import Projector, cpu, cpu_kernels, parallelproj
from cbctkit.projection.operators import to_detector, to_volume
from cbctkit.projection.tables import ray_table, voxel_table

seeds = st.integers(0, 2**31)
needs_parallelproj = pytest.mark.skipif(parallelproj.library_path() is None, reason="libparallelproj is not installed")
BACKENDS = ["native", pytest.param("parallelproj", marks=needs_parallelproj)]


def random_pose(random, reach_mm=3.0):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_quat(random.normal(size=4)).as_matrix()
    pose[:3, 3] = random.uniform(-reach_mm, reach_mm, 3)
    return pose


def random_setup(seed, views=5):
    """An oblique, anisotropic grid, seen from any direction; the source may lie inside it."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    grid = Grid.centered(random.integers(3, 40, 3), random.uniform(0.7, 2.5, 3)).moved(random_pose(random))
    distance_mm = random.choice([12, 60, 500])
    scanner = Scanner(tuple(random.integers(6, 40, 2)), random.uniform(1, 5), distance_mm, 2 * distance_mm)
    poses = np.stack([random_pose(random) for _ in range(views)])
    return grid, scanner.at(np.zeros(views)).moved(poses)


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def ball(grid, center_mm, radius_mm):
    return ((radius_mm - (grid.points() - torch.tensor(center_mm)).norm(dim=-1)) / grid.spacing_mm.mean() + 0.5).clamp(
        0, 1
    )


def chords(trajectory, center_mm, radius_mm):
    row, column = np.indices(trajectory.detector_shape) - (np.array(trajectory.detector_shape)[:, None, None] - 1) / 2
    source, center, column_step, row_step = np.moveaxis(trajectory.vectors, 1, 0)[:, :, None, None]
    rays = center + column[..., None] * column_step + row[..., None] * row_step - source
    miss_mm = np.linalg.norm(np.cross(center_mm - source, rays), axis=-1) / np.linalg.norm(rays, axis=-1)
    return torch.tensor(2 * np.sqrt(np.maximum(radius_mm**2 - miss_mm**2, 0))).float()


@pytest.mark.parametrize("backend", BACKENDS)
@given(seeds)
def test_adjoint_identity(backend, seed):
    grid, trajectory = random_setup(seed)
    projector, x = Projector(grid, trajectory, backend), torch.randn(grid.shape)
    projected = projector(x)
    y = torch.randn(trajectory.shape) + projected / projected.std()  # zero mean, yet a product far from zero
    left, right = (projected.double() * y).sum(), (x.double() * projector.adjoint(y)).sum()
    assert float(left) == pytest.approx(float(right), rel=1e-5)


@given(seeds)
def test_backprojection_has_an_exact_gradient(seed):
    grid, trajectory = random_setup(seed, views=11)
    y = torch.randn(trajectory.shape, requires_grad=True)
    volume = Projector(grid, trajectory).backproject(y)
    (gradient,) = torch.autograd.grad(volume, y, volume)
    assert float(volume.detach().double().square().sum()) == pytest.approx(
        float((gradient * y.detach()).sum()), rel=1e-4
    )


@pytest.mark.filterwarnings("ignore:Input #")
@pytest.mark.parametrize("operation", ["forward", "adjoint", "backproject"])
def test_gradcheck(operation):
    grid, trajectory = Grid.centered((3, 4, 2), 2), make_orbit("wobble", Scanner((3, 4), 3, 40, 60), 3)
    data = torch.randn(grid.shape if operation == "forward" else trajectory.shape, requires_grad=True)
    function = getattr(Projector(grid, trajectory), operation)
    assert torch.autograd.gradcheck(function, data, eps=0.5, atol=1e-4)  # linear, so a large step is exact
    assert torch.autograd.gradgradcheck(function, data, eps=0.5, atol=1e-4)


def test_operators_are_registered_properly():
    grid, trajectory = random_setup(0)
    table = torch.from_numpy(ray_table(grid, trajectory))[None]
    for operator, before, after in (to_detector, grid, trajectory), (to_volume, trajectory, grid):
        arguments = torch.randn(1, 2, *before.shape, requires_grad=True), table, after.shape, "joseph"
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        assert set(torch.library.opcheck(operator.default, arguments, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("orbit", [*ORBITS, "any direction"])
def test_chords_through_a_ball(orbit):
    random, scanner = np.random.default_rng(1), Scanner((24, 28), 3.0, 150, 300)
    if orbit == "any direction":
        trajectory = scanner.at(np.zeros(9)).moved(np.stack([random_pose(random) for _ in range(9)]))
    else:
        trajectory = make_orbit(orbit, scanner, 9)
    grid = Grid.centered((80, 70, 60), (0.5, 0.6, 0.7)).moved(random_pose(random, 0))
    center = (3.0, -2.0, 1.0)
    found, expected = Projector(grid, trajectory)(ball(grid, center, 14)), chords(trajectory, center, 14)
    assert (found - expected)[expected > 14].abs().max() < 0.3  # half a voxel
    assert relative_error(found, expected) < 0.02


@pytest.mark.parametrize("voxel_mm", [0.25, 0.97, 4.0])
def test_integrals_do_not_depend_on_the_voxel_size(voxel_mm):
    grid = Grid.centered(1, 32).with_spacing(voxel_mm)
    found = Projector(grid, Scanner((4, 4), 1.5).at([0, 90]))(torch.ones(grid.shape))
    assert torch.allclose(found, torch.tensor(grid.size_mm[0]).float(), rtol=1e-4)


@given(seeds)
def test_moving_object_and_scanner_together_changes_nothing(seed):
    grid, trajectory = random_setup(seed)
    pose, x = random_pose(np.random.default_rng(seed), 300), torch.rand(grid.shape)
    moved = Projector(grid.moved(pose), trajectory.moved(pose))
    assert relative_error(moved(x), Projector(grid, trajectory)(x)) < 1e-4


@needs_parallelproj
@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_parallelproj(seed):
    grid, trajectory = random_setup(seed)
    trajectory = Trajectory(trajectory.detector_shape, trajectory.vectors * np.array([9, 1, 1, 1])[:, None])
    ours, theirs = Projector(grid, trajectory), Projector(grid, trajectory, "parallelproj")
    x, y = torch.rand(grid.shape), torch.rand(trajectory.shape)
    assert relative_error(ours(x), theirs(x)) < 1e-3
    assert relative_error(ours.adjoint(y), theirs.adjoint(y)) < 1e-3


def test_each_sample_has_its_own_trajectory_and_channels_are_independent():
    grid, trajectories = Grid.centered((9, 8, 7), 2), [make_orbit(name, Scanner((8, 9), 3), 5) for name in ORBITS][:3]
    batched = Projector(grid, trajectories)
    for operation, shape in ("forward", grid.shape), ("adjoint", (5, 8, 9)), ("backproject", (5, 8, 9)):
        data = torch.randn(3, 2, *shape)
        together = getattr(batched, operation)(data)
        for sample, trajectory in enumerate(trajectories):
            assert torch.equal(together[sample, 1], getattr(Projector(grid, trajectory), operation)(data[sample, 1]))


def test_threads_do_not_change_the_result():
    grid, trajectory = Grid.centered((50, 41, 33), 1), make_orbit("saddle", Scanner((40, 50), 2), 19)
    projector, x, before = Projector(grid, trajectory), torch.rand(grid.shape), torch.get_num_threads()
    results = []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        results.append(projector.backproject(projector(x)) + projector.adjoint(projector(x)))
    torch.set_num_threads(before)
    assert relative_error(*results) < 1e-5


def test_more_views_than_a_gpu_texture_holds():
    grid = Grid.centered(40, 1)
    found = Projector(grid, make_orbit("circle", Scanner((1, 1), 1), 16385))(ball(grid, (0.0, 0.0, 0.0), 15))
    assert torch.allclose(found, torch.tensor(30.0), rtol=0.01)


def test_kernels_address_arrays_past_two_to_the_31(tmp_path):
    """Sparse files stand in for the arrays, and the kernels visit only their far ends."""
    volume, stack = (np.memmap(tmp_path / name, np.float32, "w+", shape=(2200, 1000, 1000)) for name in "vs")
    assert volume.size > 2**31
    grid, trajectory = Grid.centered(volume.shape, 0.1), Scanner((1000, 1000), 0.6).at(np.full(2200, 90))
    volume[-1, 490:510, 490:510] = 5
    cells = np.zeros((1, 1002, 1002, 4), np.float32)
    cpu_kernels.fill_cells(volume[-1:], cells, 0, 1002)
    cpu_kernels.trace_rays(cells, 2199, 0, ray_table(grid, trajectory), np.array([2199]), stack, 496, 504, False)
    assert stack[-1, 500, 500] == pytest.approx(0.5, rel=1e-4)

    cpu_kernels.fill_cells(stack[-1:], cells, 0, 1002)
    cpu_kernels.visit_voxels(cells, voxel_table(grid, trajectory[:1]), volume, 2199, 2200, False)
    assert volume[-1, 500, 500] == pytest.approx(5 + 0.5 * (1500 / (1000 + 109.95)) ** 2, rel=1e-4)

    strided, small = torch.from_numpy(volume)[None, 19::20, ::20, ::20], Grid.centered((110, 50, 50), 2)
    found = torch.zeros(1, 1, 1, 1)
    cpu.joseph(strided, ray_table(small, Scanner((1, 1), 1).at(90)), found, transpose=False)
    assert float(found) == pytest.approx(2 * float(strided[0, -1, 24:26, 24:26].mean()), rel=1e-4)


def test_wrong_shapes_are_named():
    grid, trajectory = random_setup(0)
    with pytest.raises(InputError, match="expects a tensor of shape"):
        Projector(grid, trajectory)(torch.zeros(2, 2, 2))
    with pytest.raises(InputError, match=r"shape \(2, \.\.\."):
        Projector(grid, [trajectory] * 2)(torch.zeros(3, *grid.shape))
    with pytest.raises(InputError, match="need one"):
        Projector(grid, [trajectory, trajectory[:2]])


@given(seeds)
def test_air_round_an_object_changes_nothing(seed):
    grid, trajectory = random_setup(seed)
    volume = torch.zeros(grid.shape)
    volume[1:-1, 2:, :-2] = 1 + torch.rand_like(volume[1:-1, 2:, :-2])
    projector = Projector(grid, trajectory)
    torch.testing.assert_close(projector(volume), projector(volume + 1e-20), atol=2e-3, rtol=1e-4)
