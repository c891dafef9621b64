import struct

import numpy as np
import pytest
import torch

from cbctkit.geometry import Grid, Scanner, make_orbit
from cbctkit.images import Scan
from cbctkit.io import open_scan, read_scan, write_scan
from cbctkit.solvers import fdk

itk = pytest.importorskip("itk")
pytestmark = pytest.mark.filterwarnings("ignore:builtin type")


@pytest.fixture(scope="module")
def rtk():
    return getattr(itk, "RTK", None) or pytest.skip("itk-rtk is not installed")


def project(rtk, geometry, blank, center, axes):
    """RTK's analytic line integrals through an ellipsoid of 0.02 per mm."""
    ellipsoid = rtk.RayEllipsoidIntersectionImageFilter[type(blank), type(blank)].New()
    ellipsoid.SetInput(blank), ellipsoid.SetGeometry(geometry), ellipsoid.SetDensity(0.02)
    ellipsoid.SetCenter(center), ellipsoid.SetAxis(axes), ellipsoid.Update()
    return ellipsoid.GetOutput()


def chord_error(scan, image):
    """How far RTK's projections of a ball at LPS (5, -8, 11), of radius 30, are from those along our rays."""
    rows, columns = np.indices(scan.trajectory.detector_shape)
    rays = np.einsum("vab,rcb->vrca", scan.trajectory.pixel_to_ray, np.stack([columns, rows, 0 * rows + 1], -1))
    to_center = ([-5, 8, 11] - scan.trajectory.sources)[:, None, None]
    miss = np.linalg.norm(np.cross(to_center, rays), axis=-1) / np.linalg.norm(rays, axis=-1)
    assert itk.array_from_image(image).max() > 1
    return np.abs(0.04 * np.sqrt(np.maximum(900 - miss**2, 0)) - itk.array_from_image(image)).max()


def test_all_nine_parameters_and_a_turned_header(rtk, tmp_path):
    geometry = rtk.ThreeDCircularProjectionGeometry.New()
    for angle in range(0, 360, 50):
        geometry.AddProjection(300, 500, angle, 7, -9, angle / 10, 25, 4, -6)
    blank = itk.image_from_array(np.zeros((8, 20, 30), np.float32))
    blank.SetSpacing([5, 6, 1]), blank.SetOrigin([-60, -70, 0])
    blank.SetDirection(np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, 1]]))
    image = project(rtk, geometry, blank, [5, -8, 11], [30] * 3)
    itk.imwrite(image, tmp_path / "p.mha"), rtk.write_geometry(geometry, str(tmp_path / "g.xml"))
    assert chord_error(open_scan(tmp_path / "p.mha", tmp_path / "g.xml").scan, image) < 2e-3


@pytest.mark.parametrize("transposed", [False, True])
def test_rtk_reads_our_orbits(rtk, tmp_path, transposed):
    trajectory = make_orbit("wobble", Scanner((20, 30), 5.0), 12).shifted(2, -1)
    trajectory = trajectory.transposed() if transposed else trajectory
    scan = Scan(torch.zeros(trajectory.shape), trajectory)
    write_scan(scan, tmp_path / "p.mha", tmp_path / "g.xml")
    geometry = rtk.read_geometry(str(tmp_path / "g.xml"))
    assert chord_error(scan, project(rtk, geometry, itk.imread(tmp_path / "p.mha"), [5, -8, 11], [30] * 3)) < 2e-3


def test_a_real_half_fan_geometry_reconstructs_flat(rtk, data_dir, tmp_path):
    xml = data_dir / "geometry" / "varian_half_fan.xml"
    blank = itk.image_from_array(np.zeros((895, 12, 128), np.float32))
    blank.SetSpacing([3.36, 3.36, 1]), blank.SetOrigin([-3.36 * 63.5, -3.36 * 5.5, 0])
    itk.imwrite(project(rtk, rtk.read_geometry(str(xml)), blank, [0, 0, 0], [190, 2000, 140]), tmp_path / "p.mha")
    volume = fdk(read_scan(tmp_path / "p.mha", xml, patient_position="HFS"), Grid.centered((100, 100, 3), 4))
    inside = (volume.grid.points()[..., :2] / torch.tensor([190, 140])).norm(dim=-1) < 0.9
    assert (volume.data[inside] / 0.02 - 1).abs().max() < 0.02


def test_elekta_frames_with_their_own_geometry(rtk, tmp_path):
    frames = ""
    for number, angle in enumerate((-90, 0, 45)):
        counts = np.full((64, 64), 40000, "<u2")
        counts[20:30, 24:40] = 40000 // (2 + number)
        header = struct.pack("<HHHIHHHHHH", 0x7000, 68, 100, 100 + counts.nbytes, 32, 1, 1, 64, 64, 1)
        (tmp_path / f"{number}.his").write_bytes(header.ljust(100, b"\0") + (-counts).tobytes())  # stored inverted
        frames += f"<Frame><GantryAngle>{angle}</GantryAngle><UCentre>0</UCentre><VCentre>0</VCentre></Frame>"
    (tmp_path / "_Frames.xml").write_text(f"<ProjectionSet><Frames>{frames}</Frames></ProjectionSet>")
    scan = read_scan(tmp_path, tmp_path / "_Frames.xml")
    np.testing.assert_allclose(scan.data[:, 20, 28] - scan.data[:, 0, 0], np.log([2, 3, 4]), atol=1e-3)
    np.testing.assert_allclose(scan.trajectory.source_detector_mm, 1536)
    np.testing.assert_allclose(
        np.linalg.norm(np.diff(scan.trajectory.sources, axis=0), axis=1), [1414.2, 765.4], atol=0.1
    )


def test_varian_frames_with_a_dead_pixel(rtk, tmp_path):
    counts = np.full((8, 16), 50000)
    counts[4, 5] = 0
    for number, angle in enumerate((0.0, 90.0)):
        header = bytearray(1024)
        struct.pack_into("<II", header, 120, 16, 8)
        struct.pack_into("<dd", header, 352, 20.0, 20.0)
        struct.pack_into("<d", header, 432, angle)
        flat = counts.ravel()
        steps = flat[17:] + flat[:-17] - flat[16:-1] - flat[1:-16]  # against the three neighbours above and left
        content = b"\xaa" * 28 + np.concatenate([flat[:17], steps]).astype("<i4").tobytes()
        (tmp_path / f"Proj_{number:05}.hnd").write_bytes(header + content + bytes(64))
    fields = {"CalibratedSAD": 1000, "CalibratedSID": 1500, "FanType": "FullFan"}
    fields |= {"CalibratedDetectorOffsetX": 0, "CalibratedDetectorOffsetY": 0}
    (tmp_path / "info.xml").write_text(f"<Info>{''.join(f'<{k}>{v}</{k}>' for k, v in fields.items())}</Info>")
    scan = open_scan(tmp_path, tmp_path / "info.xml").scan
    np.testing.assert_allclose(scan.data, np.log(139000 / 50000), rtol=1e-4)
    np.testing.assert_allclose(scan.trajectory.sources, [[0, 0, 1000], [-1000, 0, 0]], atol=1e-6)


def test_medphoton_frames_carry_their_geometry(rtk, tmp_path):
    for number, x in enumerate((0, 50)):
        itk.imwrite(itk.image_from_array(np.full((6, 8), 1000, np.uint16)), tmp_path / f"{number}.mhd")
        fields = {"SourcePosition": f"{x},0,600", "Origin": "-4,-3,-400", "Direction": "1,0,0,0,1,0,0,0,1"}
        fields |= {"table_axis_distance_cm": 0, "longitudinalposition_cm": 0, "MHD_File": f"{number}.mhd"}
        fields |= {"rescale_slope": 1e-4, "rescale_intercept": 0}
        (tmp_path / f"{number}.ora.xml").write_text(f"<O>{''.join(f'<{k}>{v}</{k}>' for k, v in fields.items())}</O>")
    scan = open_scan(tmp_path, tmp_path).scan
    np.testing.assert_allclose(scan.data, -np.log(0.1), rtol=1e-4)
    np.testing.assert_allclose(scan.trajectory.sources, [[0, 0, 600], [-50, 0, 600]], atol=1e-6)
    np.testing.assert_allclose(scan.trajectory.detector_centers, [[0.5, 0.5, -400]] * 2, atol=1e-6)
