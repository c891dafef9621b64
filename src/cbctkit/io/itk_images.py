"""MetaImage and NRRD images, through SimpleITK."""

from pathlib import Path

import numpy as np

from cbctkit.errors import InputError
from cbctkit.geometry import LPS_TO_RAS
from cbctkit.io.limits import reading, require_shape
from cbctkit.io.stored import StoredImage

_UNIT_KEY = "cbctkit_unit"


def read_itk_image(path: Path) -> StoredImage:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    with reading(path, "an image"):
        reader.ReadImageInformation()
        shape = (*reader.GetSize(), 1, 1)
        require_shape(shape, path)
        if max(shape[3:]) > 1 or reader.GetNumberOfComponents() > 1:
            raise InputError(
                f"{path} must hold one 3D image of real numbers, but has shape {reader.GetSize()} with "
                f"{reader.GetNumberOfComponents()} channels. Save the wanted frame or channel on its own."
            )
        image = reader.Execute()
    axes, spatial = image.GetDimension(), min(image.GetDimension(), 3)
    affine = np.eye(4)
    affine[:spatial, :spatial] = (np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing())[:3, :3]
    affine[:spatial, 3] = image.GetOrigin()[:3]
    unit = image.GetMetaData(_UNIT_KEY) if image.HasMetaDataKey(_UNIT_KEY) else None
    return StoredImage(sitk.GetArrayFromImage(image).reshape(shape[2::-1]), LPS_TO_RAS @ affine, unit)


def write_itk_image(array: np.ndarray, affine: np.ndarray, path: Path, *, unit: str | None = None) -> None:
    """Write `array` (k, j, i), uncompressed."""
    import SimpleITK as sitk

    lps = LPS_TO_RAS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image = sitk.GetImageFromArray(array, isVector=False)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetDirection((lps[:3, :3] / spacing + 0.0).ravel().tolist())
    if unit:
        image.SetMetaData(_UNIT_KEY, unit)
    try:
        sitk.WriteImage(image, str(path))
    except RuntimeError as error:
        raise OSError(f"Cannot write to {path.parent}. Check that the disk has room.") from error
    if path.stat().st_size < array.nbytes:
        raise OSError(f"Only part of an image was written to {path.parent}. Check that the disk has room.")
