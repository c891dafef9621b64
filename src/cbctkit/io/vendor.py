"""Varian, Elekta and medPhoton files, through RTK's readers."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from cbctkit.errors import InputError
from cbctkit.geometry import LPS_TO_RAS
from cbctkit.io.counts import repaired_log
from cbctkit.io.image_files import suffix_of
from cbctkit.io.limits import reading, require_shape
from cbctkit.io.rtk import read_rtk_parameters
from cbctkit.io.stored import StoredImage, itk_affine

_GEOMETRY_READERS = {
    ".hnd": "VarianObiGeometryReader",
    ".hnc": "VarianObiGeometryReader",
    ".xim": "VarianProBeamGeometryReader",
    ".his": "ElektaXVI5GeometryXMLFileReader",
    ".ora.xml": "OraGeometryReader",
}
VENDOR_SUFFIXES = tuple(_GEOMETRY_READERS)


def _rtk() -> Any:
    try:
        from itk import RTK
    except ImportError as error:
        raise InputError("Vendors' raw formats need RTK. Install it with: pip install 'cbctkit[vendor]'") from error
    return RTK


def read_vendor_projections(files: list[Path]) -> StoredImage:
    """Line integrals: RTK takes the logarithm, with each vendor's nominal air level."""
    rtk = _rtk()
    import itk

    with reading(files[0].parent, "raw projections"):
        reader = rtk.ProjectionsReader[itk.Image[itk.F, 3]].New()
        reader.SetFileNames([str(file) for file in files])
        reader.UpdateOutputInformation()
        image = reader.GetOutput()
        require_shape(image.GetLargestPossibleRegion().GetSize(), files[0].parent)
        reader.Update()
    array = itk.array_from_image(image)
    if suffix_of(files[0]) in (".hnd", ".hnc", ".xim"):
        for view in array:  # RTK turns a count of zero into air
            view[:] = repaired_log(np.exp(-view) * (view != 0), view == 0)
    affine = itk_affine(
        tuple(image.GetOrigin()), tuple(image.GetSpacing()), itk.array_from_matrix(image.GetDirection())
    )
    return StoredImage(array, LPS_TO_RAS @ affine)


def read_vendor_parameters(path: Path, files: list[Path]) -> np.ndarray:
    """RTK's parameters (views, 9) from the scanner's own description of the projections `files`."""
    rtk, kind = _rtk(), suffix_of(files[0])
    with reading(path, "a vendor's geometry"), tempfile.TemporaryDirectory() as folder:
        reader = getattr(rtk, _GEOMETRY_READERS[kind]).New()
        if kind == ".his":
            reader.SetFilename(str(path))
            reader.GenerateOutputInformation()
        else:
            if kind != ".ora.xml":
                reader.SetXMLFileName(str(path))
            reader.SetProjectionsFileNames([str(file) for file in files])
            reader.UpdateOutputData()
        if not reader.GetGeometry().GetGantryAngles():
            raise InputError(f"{path} describes no views. Give the scanner's XML file for these projections.")
        rtk.write_geometry(reader.GetGeometry(), f"{folder}/geometry.xml")
        return read_rtk_parameters(Path(folder, "geometry.xml"))
