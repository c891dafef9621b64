import gzip
import zipfile

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.spatial.transform import Rotation

from cbctkit.errors import InputError
from cbctkit.geometry import Alignment, Grid
from cbctkit.images import Volume
from cbctkit.io import open_volume, read_volume, write_alignment, write_volume

FLIP = np.array([-1.0, -1.0, 1.0])
TURN = Rotation.from_euler("xyz", [20, -35, 50], degrees=True).as_matrix()


def oblique_grid():
    affine = np.eye(4)
    affine[:3] = np.column_stack([TURN * [1.0, -2.0, 3.0], [10, -20, 30]])
    return Grid((5, 6, 7), affine)


def save_nifti(path, array, affine=None):
    nibabel.save(nibabel.Nifti1Image(np.asarray(array, np.float32), np.eye(4) if affine is None else affine), path)
    return path


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mha", ".mhd", ".nrrd"])
@pytest.mark.parametrize("compressed", [False, True])
def test_what_itk_writes_keeps_its_world_positions(tmp_path, ramp, suffix, compressed):
    lps = np.indices((7, 6, 5))[::-1].transpose(1, 2, 3, 0) * [1.0, 2.0, 3.0] @ TURN.T + [4, 5, -6]
    image = sitk.GetImageFromArray(ramp(lps))
    image.SetSpacing([1, 2, 3]), image.SetDirection(TURN.ravel()), image.SetOrigin([4, 5, -6])
    sitk.WriteImage(image, str(tmp_path / f"a{suffix}"), compressed)
    volume = read_volume(tmp_path / f"a{suffix}")
    np.testing.assert_allclose(volume.data, ramp(volume.grid.points().numpy() * FLIP), atol=1e-3)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mha", ".nrrd"])
def test_itk_finds_what_we_write_in_its_place(tmp_path, ramp, suffix):
    grid = oblique_grid()
    write_volume(Volume(torch.tensor(ramp(grid.points().numpy() * FLIP)), grid, "1/mm"), tmp_path / f"a.b{suffix}")
    image = sitk.ReadImage(str(tmp_path / f"a.b{suffix}"))
    assert image[4, 1, 5] == pytest.approx(ramp(np.array(image.TransformIndexToPhysicalPoint((4, 1, 5)))), abs=1e-3)
    assert read_volume(tmp_path / f"a.b{suffix}").unit == "1/mm"
    assert [path.name for path in tmp_path.iterdir()] == [f"a.b{suffix}"]


def test_stored_and_deflated_blocks_make_one_valid_gzip(tmp_path):
    data = torch.rand(96, 96, 96, generator=torch.Generator().manual_seed(0)) * (torch.arange(96) < 30)
    write_volume(Volume(data, Grid.centered(96, 1)), tmp_path / "a.nii.gz")
    packed = (tmp_path / "a.nii.gz").read_bytes()
    assert gzip.decompress(packed)[352:] == data.numpy().tobytes(order="F")
    assert len(packed) < 0.5 * data.numpy().nbytes


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
@pytest.mark.parametrize("damage", ["cut", "overwritten"])
def test_damaged_files_are_refused(tmp_path, suffix, damage):
    path = tmp_path / f"a{suffix}"
    sitk.WriteImage(sitk.GetImageFromArray(np.random.default_rng(0).random((20, 20, 20), np.float32)), str(path), True)
    content = path.read_bytes()
    path.write_bytes(content[:9000] + (b"" if damage == "cut" else bytes(50) + content[9050:]))
    with pytest.raises(InputError, match="complete"):
        read_volume(path)


def test_headers_that_claim_too_much_are_refused(tmp_path):
    (tmp_path / "a.mha").write_text(
        "NDims = 3\nDimSize = 1600 1617 1422\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
    )
    (tmp_path / "a.nrrd").write_text(
        "NRRD0004\ntype: float\ndimension: 3\nsizes: 9000 9000 9000\nendian: little\nencoding: raw\n\n"
    )
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000,) * 3)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="limit of 8 GiB"):
            read_volume(path)


def test_an_archive_past_the_limit_is_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("large", bytes(2**21))
    monkeypatch.setenv("CBCTKIT_MAX_GIB", "0.001")
    with pytest.raises(InputError, match="CBCTKIT_MAX_GIB"):
        read_volume(tmp_path / "a.zip")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((4, 4, 4, 2)), "one 3D image"),
        (np.full((4, 4, 4), np.nan), "NaN"),
        (np.arange(64.0).reshape(4, 4, 4) * 30, "HU"),
    ],
)
def test_what_is_no_ct_is_refused(tmp_path, array, message):
    with pytest.raises(InputError, match=message):
        read_volume(save_nifti(tmp_path / "a.nii", array), unit="HU")


def test_padding_without_a_tag_becomes_air(tmp_path):
    array = np.full((10, 10, 10), 40.0)
    array[:2] = -3024
    volume = read_volume(save_nifti(tmp_path / "a.nii", array))
    assert (volume.unit, volume.data.unique().tolist()) == ("HU", [-1000, 40])


def test_nifti_in_metres_and_with_doubtful_orientation(tmp_path):
    image = nibabel.Nifti1Image(np.zeros((4, 4, 4), np.float32), np.diag([0.002, 0.002, 0.002, 1]))
    image.header.set_xyzt_units("meter")
    image.set_qform(np.diag([-0.002, 0.002, 0.002, 1]), 1, update_affine=False)
    nibabel.save(image, tmp_path / "a.nii")
    with pytest.warns(UserWarning, match="disagree"):
        np.testing.assert_allclose(read_volume(tmp_path / "a.nii").grid.spacing_mm, 2, rtol=1e-6)
    nibabel.save(nibabel.Nifti1Image(np.zeros((4, 4, 4), np.float32), None), tmp_path / "b.nii")
    assert "mirrored" in open_volume(tmp_path / "b.nii").checks[0].message


def test_itk_maps_points_as_the_alignment_does(tmp_path):
    grid, matrix = Grid.centered((8, 9, 10), 4, (5, -7, 9)), np.eye(4)
    matrix[:3] = np.column_stack([TURN, [10, -3, 4]])
    write_alignment(Alignment(matrix, 0.05 * grid.points().movedim(-1, 0), grid), tmp_path, grid)
    point = np.array([8.0, -2.0, 3.0])
    rigid = sitk.ReadTransform(str(tmp_path / "rigid.tfm"))
    whole = sitk.DisplacementFieldTransform(
        sitk.ReadImage(str(tmp_path / "deformation.nii.gz"), sitk.sitkVectorFloat64)
    )
    np.testing.assert_allclose(rigid.TransformPoint(point * FLIP) * FLIP, TURN @ point + [10, -3, 4], atol=1e-9)
    np.testing.assert_allclose(
        whole.TransformPoint(point * FLIP) * FLIP, TURN @ (1.05 * point) + [10, -3, 4], atol=1e-3
    )
