import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.uid import CTImageStorage, generate_uid


def deploy(shell, root, case, succeeds=True):
    (cuda_runtime,) = shell.root.glob(".hosts/deploy/lib/python3.13/site-packages/nvidia/cu13/lib")
    app = shell.python("deploy"), shell.root / "scripts/deploy/app.py", "--bundle", root, "-i", case, "-o", "out"
    return shell(*app, succeeds=succeeds, LD_LIBRARY_PATH=str(cuda_runtime))


def write_series(source, folder):
    """A NIfTI file as a CT series of its own study, written by ITK."""
    image, writer = sitk.Cast(sitk.ReadImage(source), sitk.sitkInt16), sitk.ImageFileWriter()
    tags = {"0008|0016": CTImageStorage, "0008|0060": "CT", "0010|0010": "Phantom^Torso", "0010|0020": "1"}
    tags |= {tag: generate_uid() for tag in ("0020|000d", "0020|000e", "0020|0052")}
    tags["0020|0037"] = "\\".join(map(str, np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel()))
    writer.KeepOriginalImageUIDOn()
    folder.mkdir(parents=True)
    for index in range(image.GetDepth()):
        position = "\\".join(f"{value:.4f}" for value in image.TransformIndexToPhysicalPoint((0, 0, index)))
        plane = image[:, :, index]
        for tag, value in (tags | {"0020|0032": position, "0008|0018": generate_uid()}).items():
            plane.SetMetaData(tag, value)
        writer.SetFileName(folder / f"{index}.dcm")
        writer.Execute(plane)


def read_series(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), sitk.sitkFloat32)


def test_two_series_become_the_series_that_the_command_makes(shell, bundles, inputs):
    for role, source in inputs["fusion"].items():
        write_series(source, shell.folder / "case" / role)
    deploy(shell, bundles["fusion"], "case")
    command = Path(sys.executable).with_name("cbctkit"), "synthesize", "case/cbct", "--planning-ct", "case/planning_ct"
    shell(*command, "--out", "command")
    found, expected = read_series(shell.folder / "out/dicom/ct"), sitk.ReadImage(shell.folder / "command/sct.nii.gz")
    found, expected = sitk.DICOMOrient(found), sitk.DICOMOrient(expected)
    assert found.GetSpacing() == pytest.approx((4.5, 4.0, 5.0))
    assert found.GetOrigin() == pytest.approx(expected.GetOrigin(), abs=1e-3)
    np.testing.assert_allclose(sitk.GetArrayFromImage(found), sitk.GetArrayFromImage(expected), atol=1)
    made, given = (pydicom.dcmread(next((shell.folder / name).iterdir())) for name in ("out/dicom/ct", "case/cbct"))
    assert made.FrameOfReferenceUID == given.FrameOfReferenceUID and made.SeriesInstanceUID != given.SeriesInstanceUID
    assert (shell.folder / "out/dicom/registration.dcm").is_file()


def test_reconstruction(shell, bundles, scan_case, assert_like_the_command):
    deploy(shell, bundles["recon"], scan_case)
    assert_like_the_command("recon", shell.folder / "out/volume.nii.gz")


def test_bad_input_fails_without_output(shell, bundles, scan_case):
    assert "called cbct" in deploy(shell, bundles["fusion"], scan_case, succeeds=False).stderr.splitlines()[-1]
    assert not (shell.folder / "out").exists()
