import shutil
import subprocess

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from pydicom.uid import RTStructureSetStorage
from scipy.spatial.transform import Rotation

from cbctkit.errors import InputError
from cbctkit.geometry import Alignment, Grid
from cbctkit.images import Volume
from cbctkit.io import open_volume, write_dicom
from cbctkit.io.dicom.objects import item, new_series, save

FLIP = np.array([-1.0, -1.0, 1.0])
MATRIX = np.eye(4)
MATRIX[:3] = np.column_stack([Rotation.from_euler("z", 5, degrees=True).as_matrix(), [10, -6.3554956912994385, 3]])


def read_with_itk(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), sitk.sitkFloat64)


def ring(radius, z):
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    return np.column_stack([5 + radius * np.cos(angles), radius * np.sin(angles) - 4, 0 * angles + z])


def write_structures(path, header, contours):
    dataset = new_series(header, RTStructureSetStorage, "RTSTRUCT", 1, "")
    frame = dataset.FrameOfReferenceUID
    dataset.StructureSetROISequence, dataset.ROIContourSequence = [], []
    for number, (name, kind, polygons) in enumerate(contours, start=1):
        dataset.StructureSetROISequence.append(
            item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame)
        )
        drawn = [item(ContourGeometricType=kind, ContourData=[f"{x:.3f}" for x in each.ravel()]) for each in polygons]
        dataset.ROIContourSequence.append(item(ReferencedROINumber=number, ContourSequence=drawn))
    save(dataset, path)


@pytest.fixture
def exported(tmp_path, write_series):
    """A tube that runs past the planning CT's slices, and a point, carried by a turn, a shift and a deformation."""
    write_series(tmp_path / "cbct", cosines=(-1, 0, 0, 0, 1, 0), PatientPosition="FFS")
    write_series(tmp_path / "ct")
    tube = [ring(radius, z) for z in range(-12, 7, 3) for radius in (14, 6)]
    contours = [("Rückenmark", "CLOSED_PLANAR", tube), ("Marker", "POINT", [np.array([[1.0, 2.0, 3.0]])])]
    write_structures(tmp_path / "ct" / "rs.dcm", open_volume(tmp_path / "ct").dicom.header, contours)
    cbct, ct = open_volume(tmp_path / "cbct"), open_volume(tmp_path / "ct")
    grid = cbct.volume.grid.padded((14, 20, 6), (14, 20, 6))
    alignment = Alignment(MATRIX, torch.tensor([2.0, 0, 0]).view(3, 1, 1, 1).expand(3, *grid.shape), grid)
    volume = Volume(torch.zeros(grid.shape), grid, "HU")
    checks = write_dicom(tmp_path / "out", volume, cbct.dicom, planning_ct=ct.dicom, alignment=alignment)
    assert all(check.passed for check in checks)
    return tmp_path / "out", cbct.dicom.header, ct.dicom.header


def test_the_series_joins_the_cbct_under_new_uids(exported):
    folder, cbct, _ = exported
    images = [pydicom.dcmread(path) for path in (folder / "ct").iterdir()]
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID", "PatientPosition"):
        assert {image.get(keyword) for image in images} == {cbct.get(keyword)}
    assert len({image.SOPInstanceUID for image in images} - {cbct.SOPInstanceUID}) == 18
    assert len({image.SeriesInstanceUID for image in images} - {cbct.SeriesInstanceUID}) == 1
    assert len({image.SourceImageSequence[0].ReferencedSOPInstanceUID for image in images}) == 6
    assert images[0].ImageType[:2] == ["DERIVED", "SECONDARY"]


def test_the_registration_maps_the_planning_ct_into_the_cbct(exported):
    folder, cbct, ct = exported
    entries = {
        each.FrameOfReferenceUID: each for each in pydicom.dcmread(folder / "registration.dcm").RegistrationSequence
    }
    own, moving = (
        entries[each.FrameOfReferenceUID].MatrixRegistrationSequence[0].MatrixSequence[0] for each in (cbct, ct)
    )
    landmark = np.array([20.0, 30.0, 40.0])
    in_ct = (MATRIX[:3] @ [*landmark * FLIP, 1]) * FLIP
    np.testing.assert_allclose(
        np.reshape(moving.FrameOfReferenceTransformationMatrix, (4, 4)) @ [*in_ct, 1], [*landmark, 1]
    )
    np.testing.assert_array_equal(own.FrameOfReferenceTransformationMatrix, np.eye(4).ravel())
    assert moving.FrameOfReferenceTransformationMatrixType == "RIGID"


def test_contours_land_where_the_alignment_says(exported):
    def in_ct(contour):
        ras = np.reshape(contour.ContourData, (-1, 3)) * FLIP + [2, 0, 0]
        return (ras @ MATRIX[:3, :3].T + MATRIX[:3, 3]) * FLIP

    structures = pydicom.dcmread(exported[0] / "rtstruct.dcm")
    tube, marker = (roi.ContourSequence for roi in structures.ROIContourSequence)
    assert structures.StructureSetROISequence[0].ROIName == "Rückenmark"
    np.testing.assert_allclose(in_ct(marker[0]), [[1, 2, 3]], atol=1e-3)
    assert sorted(round(in_ct(contour)[0, 2]) for contour in tube) == sorted([*range(-12, 7, 3)] * 2)
    radii = sorted((np.linalg.norm(in_ct(contour)[:, :2] - [5, -4], axis=1) for contour in tube), key=np.mean)
    assert max(np.abs(each - (6 if index < 7 else 14)).max() for index, each in enumerate(radii)) < 0.5
    heights = {
        (d := pydicom.dcmread(p)).SOPInstanceUID: d.ImagePositionPatient[2] for p in (exported[0] / "ct").iterdir()
    }
    assert all(heights[each.ContourImageSequence[0].ReferencedSOPInstanceUID] == each.ContourData[2] for each in tube)


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dciodvfy (dicom3tools) is not installed")
def test_an_independent_validator_finds_no_error(exported):
    for name in ("ct/0001.dcm", "registration.dcm", "rtstruct.dcm"):
        report = subprocess.run(
            ["dciodvfy", exported[0] / name], capture_output=True, encoding="utf-8", errors="replace"
        )
        assert (report.returncode, [line for line in report.stderr.splitlines() if line.startswith("Error")]) == (0, [])


@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, 1, 1), (-1, -1, -1)])
def test_values_and_positions_survive_without_a_source(tmp_path, signs):
    grid = Grid.centered((4, 5, 6), (1, 2, 3), (-6.3554956912994385, 1 / 3, 1e-11)).moved(np.diag([*signs, 1]))
    data = torch.zeros(grid.shape)
    data[:, 1, 2] = torch.tensor([-1000, 0.4, 3071, 40000])
    write_dicom(tmp_path / "out", Volume(data, grid, "HU"), None)
    image, points = read_with_itk(tmp_path / "out" / "ct"), grid.points()[:, 1, 2].numpy() * FLIP
    assert [image.EvaluateAtPhysicalPoint(point) for point in points] == pytest.approx([-1000, 0, 3071, 40000], abs=0.1)
    header = pydicom.dcmread(tmp_path / "out" / "ct" / "0001.dcm")
    assert header.PatientName and header.PatientID
    assert max(len(str(value)) for value in header.ImagePositionPatient) <= 16


def test_structures_of_another_frame_are_refused_and_leave_nothing(tmp_path, write_series):
    write_series(tmp_path / "ct")
    write_structures(tmp_path / "rs.dcm", item(), [("Other", "CLOSED_PLANAR", [ring(5, 0)])])
    ct = open_volume(tmp_path / "ct", unit="HU")
    with pytest.raises(InputError, match="frame of reference"):
        write_dicom(
            tmp_path / "out",
            ct.volume,
            None,
            planning_ct=ct.dicom,
            alignment=Alignment(),
            structures=tmp_path / "rs.dcm",
        )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ct", "rs.dcm"]


def test_two_patients_are_reported_without_naming_them(tmp_path, write_series):
    write_series(tmp_path / "cbct"), write_series(tmp_path / "ct", PatientID="Q-9")
    cbct, ct = open_volume(tmp_path / "cbct", unit="HU"), open_volume(tmp_path / "ct")
    (check,) = write_dicom(tmp_path / "out", cbct.volume, cbct.dicom, planning_ct=ct.dicom, alignment=Alignment())
    assert not check.passed and "Q-9" not in check.message
