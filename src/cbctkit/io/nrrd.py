"""NRRD images, through SimpleITK."""

import gzip
import math
from pathlib import Path

import numpy as np

from cbctkit.geometry import LPS_TO_RAS
from cbctkit.io.limits import reading
from cbctkit.io.stored import UNIT_KEY, StoredImage, itk_affine, itk_placement, volume_shape


def read_nrrd(path: Path) -> StoredImage:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    with reading(path, "NRRD"):
        reader.ReadImageInformation()
        shape = volume_shape(reader.GetSize(), path, channels=reader.GetNumberOfComponents())
        _verify_checksum(path, 8 * math.prod(shape))
        image = reader.Execute()
    affine = itk_affine(image.GetOrigin(), image.GetSpacing(), np.array(image.GetDirection()))
    unit = image.GetMetaData(UNIT_KEY) if image.HasMetaDataKey(UNIT_KEY) else None
    return StoredImage(sitk.GetArrayFromImage(image).reshape(shape[::-1]), LPS_TO_RAS @ affine, unit)


def _verify_checksum(path: Path, most_bytes: int) -> None:
    """ITK stops short of a gzip stream's end, and so takes damaged data for good."""
    with path.open("rb") as file:
        header, found, _ = file.read(2**20).partition(b"\n\n\x1f\x8b")
        if found and b"encoding: gz" in header:
            file.seek(len(header) + 2)
            gzip.GzipFile(fileobj=file).seek(most_bytes + 1)


def write_nrrd(array: np.ndarray, affine: np.ndarray, path: Path, *, unit: str | None = None) -> None:
    """Write `array` (k, j, i), uncompressed."""
    import SimpleITK as sitk

    origin, spacing, direction = itk_placement(LPS_TO_RAS @ affine)
    image = sitk.GetImageFromArray(array, isVector=False)
    image.SetOrigin(origin.tolist())
    image.SetSpacing(spacing.tolist())
    image.SetDirection(direction.ravel().tolist())
    if unit:
        image.SetMetaData(UNIT_KEY, unit)
    try:
        sitk.WriteImage(image, str(path))
    except RuntimeError as error:
        raise OSError(f"Cannot write to {path.parent}. Check that the disk has room.") from error
    if path.stat().st_size < array.nbytes:
        raise OSError(f"Only part of an image was written to {path.parent}. Check that the disk has room.")
