"""RTK reads our files, and its own operators must give our numbers."""

import numpy as np
import pytest
import torch

from cbctkit.geometry import LPS_TO_RAS, Grid, Scanner, make_orbit
from cbctkit.images import Scan
from cbctkit.io import read_scan, read_volume, write_scan
from cbctkit.projection import Projector
from cbctkit.simulation import random_object
from cbctkit.solvers import fdk

itk = pytest.importorskip("itk")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def rtk_geometry(path):
    reader = itk.RTK.ThreeDCircularProjectionGeometryXMLFileReader.New(Filename=str(path))
    reader.GenerateOutputInformation()
    return reader.GetOutputObject()


def test_forward_projection_on_a_wobble(tmp_path):
    volume, trajectory = (
        random_object(Grid.centered((40, 32, 36), (1, 1.3, 1.1)), 0),
        make_orbit("wobble", Scanner((40, 48), 2, 200, 300), 7),
    )
    write_scan(Scan(torch.zeros(trajectory.shape), trajectory), tmp_path / "zeros.mha", tmp_path / "geometry.xml")
    image = itk.Image[itk.F, 3]
    joseph = itk.RTK.JosephForwardProjectionImageFilter[image, image].New(
        Geometry=rtk_geometry(tmp_path / "geometry.xml")
    )
    joseph.SetInput(0, itk.imread(tmp_path / "zeros.mha"))
    lps = Grid.centered(volume.grid.shape, volume.grid.spacing_mm)
    assert np.allclose(lps.moved(LPS_TO_RAS).corners_mm[0], volume.grid.corners_mm[6])
    solid = itk.image_from_array(volume.data.flip(0, 1).permute(2, 1, 0).contiguous().numpy())
    solid.SetSpacing(lps.spacing_mm.tolist())
    solid.SetOrigin(lps.corners_mm[0].tolist())
    joseph.SetInput(1, solid)
    joseph.Update()
    expected = torch.from_numpy(itk.array_from_image(joseph.GetOutput()))
    assert (Projector(volume.grid, trajectory)(volume.data) - expected).norm() < 2e-3 * expected.norm()


def test_fdk_of_the_measured_walnut(data_dir, tmp_path):
    folder, image = data_dir / "walnut", itk.Image[itk.F, 3]
    empty = itk.RTK.ConstantImageSource[image].New(
        Size=[128, 24, 128], Spacing=[0.3] * 3, Origin=[-19.05, -3.0, -19.05]
    )
    theirs = itk.RTK.FDKConeBeamReconstructionFilter[image, image, itk.F].New(
        Geometry=rtk_geometry(folder / "geometry.xml")
    )
    theirs.SetInput(0, empty.GetOutput())
    theirs.SetInput(1, itk.imread(folder / "projections.mha"))
    itk.imwrite(theirs.GetOutput(), tmp_path / "rtk.mha")
    expected = read_volume(tmp_path / "rtk.mha")
    found = fdk(read_scan(folder / "projections.mha", folder / "geometry.xml"), expected.grid).data
    assert np.corrcoef(found.flatten(), expected.data.flatten())[0, 1] > 0.999
    assert float(found.mean()) == pytest.approx(float(expected.data.mean()), rel=0.01)
