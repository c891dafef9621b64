import numpy as np
import pytest
import torch
import trimesh

from cbctkit.errors import InputError
from cbctkit.geometry import Grid, Scanner, make_orbit
from cbctkit.images import Volume
from cbctkit.simulation import Physics, acquire, mesh_object, random_object, simulate, torso_phantom
from cbctkit.simulation.meshes import voxelize

SLAB = Volume(torch.full((40, 10, 40), 0.02), Grid.centered((40, 10, 40), 10), "1/mm")  # 2 along y
HEAD_ON = Scanner((64, 64), 0.5).at([0, 0])


def test_noise_is_poisson_plus_electronic_and_seeded():
    counts = 1e4 * np.exp(-2)
    for electronic in 0, 40:
        data = acquire(SLAB, HEAD_ON, Physics(1e4, electronic), seed=1).data
        assert float(data.mean()) == pytest.approx(2, abs=0.005)
        assert float(data.var()) == pytest.approx((counts + electronic**2) / counts**2, rel=0.06)
    assert torch.equal(data, acquire(SLAB, HEAD_ON, Physics(1e4, 40), seed=1).data)
    assert not torch.equal(data, acquire(SLAB, HEAD_ON, Physics(1e4, 40), seed=2).data)


def test_scatter_and_hardening_lower_the_integrals_as_stated():
    scattered, hardened = (
        acquire(SLAB, HEAD_ON, each).data for each in (Physics(scatter=0.1), Physics(beam_hardening=0.2))
    )
    assert float(scattered.mean()) == pytest.approx(2 - np.log(1.2), abs=1e-3)
    assert float(hardened.mean()) == pytest.approx(-np.log((np.exp(-2.4) + np.exp(-1.6)) / 2), abs=1e-3)


def test_jitter_and_motion_move_a_bead_but_not_the_recorded_geometry():
    grid, trajectory = Grid.centered(12, 1), Scanner((24, 24), 1.0, 1000, 1000).at(np.zeros(200))
    bead = Volume(torch.exp(-grid.points().square().sum(dim=-1) / 4), grid, "1/mm")

    def wander_px(physics):
        scan = acquire(bead, trajectory, physics)
        assert scan.trajectory is trajectory
        profiles = torch.stack([scan.data.sum(dim=1), scan.data.sum(dim=2)])
        return ((profiles @ torch.arange(24.0)) / profiles.sum(dim=2)).std(dim=1)

    assert torch.allclose(wander_px(Physics(jitter_px=1.5)), torch.tensor(1.5), rtol=0.15)
    assert 1 < wander_px(Physics(motion_mm=3)).norm() < 3 / 2**0.5 + 0.05
    assert wander_px(Physics()).max() < 1e-4


@pytest.mark.parametrize("missing_faces", [0, 40])
def test_meshes_are_filled_even_with_holes(missing_faces):
    triangles = np.array(trimesh.creation.icosphere(3, 12).triangles)[missing_faces:] + 19.5
    solid = voxelize(triangles, (40, 40, 40), np.random.default_rng(0))
    assert float(solid.sum()) == pytest.approx(4 / 3 * np.pi * 12**3, rel=0.04)
    assert solid[20, 20, 20] == 1 and solid[2, 2, 2] == 0


def test_a_mesh_file_is_scanned_with_inner_volumes(tmp_path):
    trimesh.creation.box((3, 2, 2)).export(tmp_path / "box.stl")
    scan, truth = simulate(tmp_path / "box.stl", orbit="helix", views=6, voxel_mm=2)
    assert len(scan) == 6 and truth.grid.shape == (32, 32, 32) and 0.5 < scan.data.max() < 4
    assert truth.data[truth.data > 0].max() > 1.1 * truth.data[truth.data > 0].median()
    (tmp_path / "empty.obj").write_text("v 0 0 0\n")
    with pytest.raises(InputError, match="no triangles"):
        mesh_object(tmp_path / "empty.obj", truth.grid, 0)


def test_a_fitted_scanner_holds_the_object_unless_told_to_truncate():
    solid = random_object(Grid.centered(24, 1, (100, -30, 7)), 0)
    whole, cut = (simulate(solid, views=8, field=field)[0].data for field in (1, 0.3))
    assert whole[:, :, [0, -1]].max() < 0.05 * whole.max() < cut[:, :, [0, -1]].max()


def test_the_torso_has_its_tissues_and_changes_from_day_to_day():
    grid = Grid.centered((90, 68, 40), (4, 4, 6))
    today, tomorrow = (torso_phantom(grid, day=day).data for day in (0, 1))
    for low, high in (-850, -800), (-110, -80), (30, 70), (300, 760):
        assert ((today > low) & (today < high)).float().mean() > 0.005
    assert 0.001 < ((today - tomorrow).abs() > 500).float().mean() < 0.08


def test_impossible_physics_is_refused():
    for settings in {"photons": 0}, {"scatter": -1}, {"beam_hardening": 1}, {"motion_mm": float("nan")}:
        with pytest.raises(InputError):
            acquire(SLAB, make_orbit("circle", Scanner(), 2), Physics(**settings))
