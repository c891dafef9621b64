import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cbctkit.errors import InputError
from cbctkit.geometry import ORBITS, Alignment, Gantry, Grid, Scanner, Trajectory, make_orbit
from cbctkit.images import Scan, Volume, resample, smooth

seeds = st.integers(0, 2**31)
SCANNER = Scanner((30, 40), 3.0, 400, 600)


def random_pose(seed):
    random = np.random.default_rng(seed)
    pose = np.eye(4)
    pose[:3] = np.column_stack([Rotation.from_quat(random.normal(size=4)).as_matrix(), random.uniform(-50, 50, 3)])
    return pose


@pytest.mark.parametrize("orbit", ORBITS)
def test_projection_matrices_send_pixels_to_their_own_index(orbit):
    trajectory = make_orbit(orbit, SCANNER, 11)
    pixel = trajectory.detector_centers + (7 - 19.5) * trajectory.column_steps + (25 - 14.5) * trajectory.row_steps
    halfway = np.column_stack([(pixel + trajectory.sources) / 2, np.ones(11)])
    assert np.allclose(np.einsum("vab,vb->va", trajectory.world_to_pixel, halfway), (3.5, 12.5, 0.5))


def test_shifted_circle_has_the_papers_distances():
    trajectory = make_orbit("shifted-circle", Scanner((100, 100), 4.5, 150, 600), 8)
    assert np.allclose(np.linalg.norm(trajectory.sources[:, :2], axis=1), [150] * 4 + [160] * 4)
    assert np.allclose(trajectory.source_detector_mm, 600)
    assert np.ptp(trajectory.sources[:, 2]) == pytest.approx(20)


@given(seeds, st.sampled_from(["circle", "short-scan", "offset-detector", "helix", "wobble", "shifted-circle"]))
def test_gantry_finds_axis_and_isocentre_in_any_frame(seed, orbit):
    pose = random_pose(seed)
    gantry = Gantry(make_orbit(orbit, SCANNER, 48).moved(pose))
    assert abs(gantry.axis @ pose[:3, 2]) == pytest.approx(1, abs=1e-6)
    assert np.allclose(gantry.isocenter_mm, pose[:3, 3], atol=0.05)


@given(seeds)
def test_resampling_keeps_a_linear_ramp_between_oblique_grids(seed):
    pose = random_pose(seed)
    grid, inner = Grid.centered((20, 24, 16), (2, 1.5, 3)).moved(pose), Grid.centered(5, 1.3, pose[:3, 3])
    slope = torch.tensor([1.0, -2.0, 0.5])
    assert torch.allclose(resample(Volume(grid.points() @ slope, grid), inner).data, inner.points() @ slope, atol=1e-3)


def test_space_outside_a_ct_is_air_not_water():
    grid = Grid.centered(6, 2)
    moved = resample(Volume(torch.zeros(grid.shape), grid, "HU"), Grid.centered(6, 2, (4, 0, 0)))
    assert moved.data[:, 0, 0].tolist() == [0, 0, 0, 0, -1000, -1000]


@given(seeds)
def test_an_alignment_cancels_its_inverse(seed):
    grid, generator = Grid.centered(12, 10), torch.Generator().manual_seed(seed)
    alignment = Alignment(random_pose(seed), 30 * smooth(torch.randn(3, *grid.shape, generator=generator), 2), grid)
    points = 30 * torch.randn(50, 3, generator=generator)
    assert torch.allclose(alignment.inverse_points(alignment(points)), points, atol=0.01)


def test_binning_keeps_each_pixel_where_its_parts_were():
    trajectory = make_orbit("wobble", Scanner((7, 11), 2.0), 3)

    def heights(trajectory):
        row, column = np.indices(trajectory.detector_shape)
        pixels = np.stack([column, row, np.ones_like(row)], axis=-1)
        return torch.tensor(np.einsum("vb,rcb->vrc", trajectory.pixel_to_ray.sum(axis=1), pixels)).float()

    binned = Scan(heights(trajectory), trajectory).binned(2, 3)
    assert torch.allclose(binned.data, heights(binned.trajectory), atol=1e-2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Grid((4, 0, 4), np.eye(4)), "three positive"),
        (lambda: Grid((4, 4, 4), np.zeros((4, 4))), "invertible"),
        (lambda: Grid.centered(4, -1), "voxel size"),
        (lambda: Trajectory((4, 4), np.zeros((3, 12))), "views, 4, 3"),
        (lambda: Trajectory((4, 4), np.zeros((3, 4, 3))), "view 0 the detector has no area"),
        (lambda: Trajectory((4, 4), np.full((3, 4, 3), np.nan)), "NaN"),
        (lambda: make_orbit("spiral", SCANNER, 8), "Choose from: circle"),
        (lambda: make_orbit("circle", SCANNER, 1), "at least 2 views"),
        (lambda: Scan(torch.zeros(5, 30, 40), make_orbit("circle", SCANNER, 4)), "5 views but its geometry has 4"),
        (lambda: Scan(torch.zeros(4, 40, 30), make_orbit("circle", SCANNER, 4)), "expects"),
        (lambda: Volume(torch.tensor([[[0, np.nan]]]), Grid.centered((1, 1, 2), 1)), r"index \(0, 0, 1\)"),
        (lambda: Volume(torch.zeros(2, 2, 2), Grid.centered(2, 1)).to_hu(), "unit is unknown"),
        (lambda: Alignment(np.eye(4), torch.zeros(3, 2, 2, 2), Grid.centered(3, 1)), "displacement"),
    ],
)
def test_bad_values_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


@given(seeds)
def test_parallel_grids_resample_as_scipy_does(seed):
    random = np.random.default_rng(seed)
    source = Grid.centered(random.permutation([130, 5, 7]), random.uniform(1, 2, 3)).moved(random_pose(seed))
    new_to_old = np.diag([*random.uniform(0.5, 1.5, 3) * random.choice([-1, 1], 3), 1])
    new_to_old[:3, 3] = np.where(np.diag(new_to_old)[:3] < 0, source.shape, 0) + random.uniform(-2, 2, 3)
    target = Grid(source.shape, source.voxel_to_world @ new_to_old).permuted(random.permutation(3).tolist())
    data = random.normal(size=source.shape)
    index = np.moveaxis(apply_affine(source.world_to_voxel, target.points().numpy()), -1, 0)
    margin = (np.array(source.shape) / 2 - np.abs(np.moveaxis(index, 0, -1) + 0.5 - np.array(source.shape) / 2)).min(-1)
    expected = np.where(margin > 0, ndimage.map_coordinates(data, index, order=1, mode="nearest"), 9)
    found = resample(Volume(torch.tensor(data), source), target, fill=9, antialias=False).data.numpy()
    assert np.allclose(found[np.abs(margin) > 1e-3], expected[np.abs(margin) > 1e-3], atol=1e-3)


def test_long_axes_are_blurred_as_scipy_does_and_differentiably():
    data = torch.randn(2, 101, 140, 105, generator=torch.Generator().manual_seed(0), requires_grad=True)
    blurred, inner = smooth(data, (1.1, 2.1, 3.1)), np.s_[:, 13:-13, 13:-13, 13:-13]
    expected = ndimage.gaussian_filter(data.detach().numpy(), (0, 1.1, 2.1, 3.1))
    assert np.allclose(blurred.detach()[inner], expected[inner], atol=1e-5)
    (gradient,) = torch.autograd.grad(blurred.square().sum() / 2, data)
    assert float((gradient * data.detach()).sum()) == pytest.approx(float(blurred.detach().square().sum()), rel=1e-3)
