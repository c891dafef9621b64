import zipfile

import numpy as np
import pytest

from cbctkit.errors import InputError
from cbctkit.io import open_volume, read_volume

FLIP = np.array([-1.0, -1.0, 1.0])
COSINES = {
    "HFS": (1, 0, 0, 0, 1, 0),
    "FFS": (-1, 0, 0, 0, 1, 0),
    "HFP": (-1, 0, 0, 0, -1, 0),
    "FFP": (1, 0, 0, 0, -1, 0),
    "HFDL": (0, -1, 0, 1, 0, 0),
    "coronal": (1, 0, 0, 0, 0, -1),
}


def errors(volume, ramp):
    return np.abs(volume.data.numpy() - ramp(volume.grid.points().numpy() * FLIP))


@pytest.mark.parametrize("position", COSINES)
def test_every_patient_position_gives_the_same_world(tmp_path, write_series, ramp, position):
    write_series(tmp_path, cosines=COSINES[position])
    volume = read_volume(tmp_path)
    assert volume.grid.shape == (16, 12, 6)
    assert errors(volume, ramp).max() < 0.2


def test_missing_and_uneven_slices_keep_their_positions(tmp_path, write_series, ramp):
    write_series(tmp_path, [np.array([0, 0, z]) for z in (0, 3, 6, 12, 15, 20)])
    opened = open_volume(tmp_path)
    assert errors(opened.volume, ramp).max() < 0.2
    assert [(check.passed, check.value) for check in opened.checks] == [(False, 6)]


def test_tilted_slices_give_a_rectangular_grid(tmp_path, write_series, ramp):
    write_series(tmp_path, [np.array([0, 0, 3.0 * n]) for n in range(6)], (1, 0, 0, 0, 0.96, -0.28))
    volume = read_volume(tmp_path)
    axes = volume.grid.voxel_to_world[:3, :3] / volume.grid.spacing_mm
    np.testing.assert_allclose(axes.T @ axes, np.eye(3), atol=1e-6)
    assert errors(volume, ramp)[:, 3:11].max() < 0.2


@pytest.mark.parametrize(("fill", "tag"), [(-2000, -976), (-2000, None), (0, 1024), (2976, 4000)])
def test_padding_becomes_air_but_equal_tissue_stays(tmp_path, write_series, fill, tag):
    def values(lps):
        return np.where(lps[..., 0] < -12, fill, np.where(lps[..., 0] == 1, 0, 50))

    write_series(tmp_path, values=values, slope=1, PixelPaddingValue=tag)
    assert read_volume(tmp_path, unit="HU").data[:, 0, 0].tolist() == [-1000] * 2 + [50] * 6 + [0] + [50] * 7


def test_five_series_are_listed_and_each_can_be_picked(tmp_path, write_series):
    for number in range(5):
        write_series(
            tmp_path / str(number), values=lambda lps, n=number: 0 * lps[..., 0] + n, SeriesDescription=f"s{number}"
        )
    with pytest.raises(InputError, match=r"5 volumes.*'s3'.*--cbct-series"):
        read_volume(tmp_path)
    assert {read_volume(tmp_path, series=number).data.max().item() for number in range(1, 6)} == set(range(5))
    assert read_volume(tmp_path, series="s3").data.max() == 3
    with pytest.raises(InputError, match="no series 6"):
        read_volume(tmp_path, series=6)


def test_a_zip_with_clutter_is_read_and_never_unpacked(tmp_path, write_series, ramp):
    write_series(tmp_path / "ct")
    write_series(tmp_path / "ct", cosines=COSINES["coronal"], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    with zipfile.ZipFile(tmp_path / "ct.zip", "w") as archive:
        archive.writestr("../notes.txt", "text")
        for file in (tmp_path / "ct").iterdir():
            archive.write(file, f"deep/{file.name}"), archive.write(file, f"copy/{file.name}")
    before = sorted(tmp_path.parent.glob("*")), sorted(tmp_path.rglob("*"))
    assert errors(read_volume(tmp_path / "ct.zip"), ramp).max() < 0.2
    assert (sorted(tmp_path.parent.glob("*")), sorted(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImagePositionPatient": None}, "place is unknown"),
        ({"Rows": 60000, "Columns": 60000}, "limit"),
        ({"PixelData": bytes(10)}, "complete"),
        ({"Modality": "MR"}, "not HU"),
    ],
)
def test_unusable_series_are_refused(tmp_path, write_series, tags, message):
    write_series(tmp_path, **tags)
    with pytest.raises(InputError, match=message):
        read_volume(tmp_path, unit="HU")


@pytest.mark.parametrize(
    ("name", "slices", "step_mm", "finding"),
    [
        ("tilt_uneven_spacing.zip", 37, 4.0, "18.5°"),
        ("tilt_without_tag.zip", 4, 4.85, "14.0°"),
        ("missing_slice.zip", 5, 5.0, "5 to 10 mm"),
        ("feet_first_padding.zip", 6, 5.0, ""),
        ("jpeg2000_no_extension.zip", 6, 2.0, ""),
        ("enhanced_multiframe.zip", 2, 10.0, "not a CT in HU"),
        ("lung.mha", 64, 5.0, ""),
    ],
)
def test_real_files(data_dir, name, slices, step_mm, finding):
    opened = open_volume(data_dir / "formats" / name)
    assert (opened.volume.grid.shape[2], opened.volume.grid.spacing_mm[2]) == (slices, pytest.approx(step_mm, abs=0.01))
    assert finding in " ".join(check.message for check in opened.checks)
    assert opened.volume.data.min() > -1200


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("three_phases_one_series.zip", r"acquisition 3.*--planning-ct-series"),
        ("two_series.zip", r"\[2\].*--planning-ct-series"),
        ("enhanced_multiframe.zip", "not HU"),
        ("oblique_8bit.nii.gz", "must be in HU"),
    ],
)
def test_real_files_that_are_no_single_ct(data_dir, name, message):
    with pytest.raises(InputError, match=message):
        read_volume(data_dir / "formats" / name, unit="HU")


def test_real_multiframe_geometry(data_dir):
    corners = open_volume(data_dir / "formats" / "enhanced_multiframe.zip").volume.grid.corners_mm * FLIP
    np.testing.assert_allclose(
        corners[[0, 1, 4]], [[99.5, -301.5, -149], [99.5, -301.5, -159], [-99.11, -301.5, -149]], atol=0.01
    )


def test_every_transfer_syntax_decodes_to_one_picture(data_dir, tmp_path):
    zipfile.ZipFile(data_dir / "formats" / "transfer_syntaxes.zip").extractall(tmp_path)
    images = [open_volume(path).volume.data for path in sorted(tmp_path.iterdir())]
    assert len(images) == 11
    assert max((image - images[0]).abs().mean() for image in images) < 6  # two are lossy
