import numpy as np
import pytest
import torch
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from cbctkit.errors import InputError
from cbctkit.geometry import Alignment, Grid
from cbctkit.images import Volume, resample, smooth
from cbctkit.io import read_volume
from sct_fusion.cases import find_cases, name_of
from sct_fusion.evaluation.trials import Trial
from sct_fusion.filters import grown, shrunk
from sct_fusion.preparation import working_cbct
from sct_fusion.registration import align, deform, jacobian, pyramid, register


def moved(volume, matrix):
    return Volume(volume.data, volume.grid.moved(matrix), "HU")


def offset(angles_deg, shift_mm):
    return from_matvec(Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix(), shift_mm)


def error_mm(found, true, working):
    points = working.grid.points()[working.field & (working.image.data > -500)]
    return float((found(points) - true(points)).norm(dim=1).mean())


@pytest.fixture(scope="module")
def working(patient):
    return working_cbct(patient.cbct)


def test_rigid_pose_is_found_from_an_unrelated_origin(patient, working):
    true = offset((8, -10, 9), (400, -90, 1000))
    found = align(pyramid(working.image, working.field_volume, moved(patient.whole, true)))
    assert error_mm(Alignment(found), Alignment(true), working) < 0.5


def test_affine_map_is_found(patient, working):
    true = offset((5, -8, 12), (10, 20, -30)) @ np.diag([1.25, 0.8, 1.1, 1])
    found = align(pyramid(working.image, working.field_volume, moved(patient.whole, true)), affine=True)
    assert error_mm(Alignment(found), Alignment(true), working) < 1


def test_a_smooth_deformation_is_recovered(patient, working):
    grid = patient.whole.grid
    x, y, _ = grid.points().unbind(dim=-1)
    true = Alignment(displacement=torch.stack([5 * (y / 50).sin(), 5 * (x / 60).cos(), 4 * (x / 70).sin()]), grid=grid)
    cbct = resample(patient.whole, working.grid, true)
    found = deform(pyramid(cbct, working.field_volume, patient.whole), np.eye(4))
    assert error_mm(Alignment(), true, working) > 4
    assert error_mm(found, true, working) < 1.5  # half a voxel


def test_organs_that_slide_along_the_spine_are_followed(patient, working):
    grid, body = patient.whole.grid, patient.whole.data > -950
    organs = smooth((shrunk(body, (9, 9, 0)) & ~grown(patient.whole.data > 250, 3)).float(), 2.5)
    true = Alignment(displacement=torch.stack([0 * organs, 0 * organs, 14 * organs]), grid=grid)
    found = deform(pyramid(resample(patient.whole, working.grid, true), working.field_volume, patient.whole), np.eye(4))
    points = working.grid.points()[working.field & (resample(Volume(organs, grid), working.grid).data > 0.8)]
    assert (found(points) - true(points)).norm(dim=1).mean() < 3.5


def test_an_organ_that_has_filled_is_followed(patient, working):
    grid = patient.whole.grid
    outwards = grid.points() - torch.tensor([25, 15, 0])
    swelling = -0.7 * outwards * torch.exp(-outwards.square().sum(dim=-1, keepdim=True) / (2 * 22**2))
    true = Alignment(displacement=swelling.movedim(-1, 0), grid=grid)
    found = deform(pyramid(resample(patient.whole, working.grid, true), working.field_volume, patient.whole), np.eye(4))
    points = grid.points()[swelling.norm(dim=-1) > 7]
    assert (found(points) - true(points)).norm(dim=1).mean() < 3.2  # about a voxel


def test_even_a_limp_deformation_between_unlike_images_does_not_fold(patient, working):
    upside_down = patient.whole.with_data(patient.whole.data.flip(1))
    found = deform(pyramid(working.image, working.field_volume, upside_down)[:3], np.eye(4), stiffness=0.01)
    grid = found.grid.with_spacing(2.5)
    displacement = (found(grid.points()) - grid.points()).movedim(-1, 0)
    assert displacement.abs().max() > 15
    assert jacobian(displacement, grid).min() > 0


def test_jacobian_of_a_scaling_on_an_oblique_grid():
    grid = Grid.centered((6, 7, 8), (1, 2, 3)).moved(offset((10, 20, 30), (5, 6, 7)))
    ratios = jacobian(0.1 * grid.points().movedim(-1, 0), grid)
    torch.testing.assert_close(ratios, torch.full(grid.shape, 1.1**3))


def test_a_planning_ct_of_something_else_is_refused(patient, working):
    upside_down = patient.planning_ct.with_data(patient.planning_ct.data.flip(1, 2))
    with pytest.raises(InputError, match="does not match"):
        register(working.image, working.field_volume, upside_down)


@pytest.fixture(scope="module")
def pancreas(data_dir):
    return working_cbct(read_volume(data_dir / "pancreas/cbct.nii.gz"))


def test_real_rigid_result_ignores_the_planning_cts_frame(data_dir, pancreas):
    planning_ct, change = read_volume(data_dir / "pancreas/planning_ct.nii.gz"), offset((10, -10, 10), (100, -100, 100))
    plain, shifted = (
        align(pyramid(pancreas.image, pancreas.field_volume, ct)) for ct in (planning_ct, moved(planning_ct, change))
    )
    shifted = np.linalg.inv(change) @ shifted
    assert error_mm(Alignment(plain), Alignment(shifted), pancreas) < 1
    assert np.degrees(Rotation.from_matrix(plain[:3, :3].T @ shifted[:3, :3]).magnitude()) < 0.5


def test_a_bright_rim_is_not_taken_for_a_chest_wall(data_dir):
    """This small field cuts the abdomen, and its rim resembles the ribs 25 cm away."""
    (case,) = (case for case in find_cases(data_dir / "ct/train") if name_of(case) == "hcc_006")
    problem = Trial("simulated change", case, draw=1).problem()
    working = working_cbct(problem.cbct)
    found = align(pyramid(working.image, working.field_volume, problem.planning_ct))
    assert error_mm(Alignment(found), Alignment(problem.start), working) < 8


def test_another_real_patient_is_refused(data_dir, pancreas):
    with pytest.raises(InputError, match="same patient"):
        register(pancreas.image, pancreas.field_volume, read_volume(data_dir / "ct/train/totalseg_example.nii.gz"))
