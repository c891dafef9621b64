"""Single-file images with a header, chosen by suffix."""

from pathlib import Path

import numpy as np

from cbctkit.errors import InputError
from cbctkit.io.itk_images import read_itk_image, write_itk_image
from cbctkit.io.output import output_file
from cbctkit.io.stored import StoredImage

_NIFTI = (".nii", ".nii.gz")
_WRITABLE = (*_NIFTI, ".mha", ".nrrd")
IMAGE_SUFFIXES = (*_WRITABLE, ".mhd", ".nhdr")


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def read_image(path: Path) -> StoredImage:
    if not has_suffix(path, _NIFTI):
        return read_itk_image(path)
    from cbctkit.io.nifti import read_nifti

    return read_nifti(path)


def write_image(array: np.ndarray, affine: np.ndarray, path: Path, *, unit: str | None = None) -> None:
    """Write `array` (k, j, i) atomically; `affine` maps (i, j, k) to RAS mm."""
    from cbctkit.io.nifti import write_nifti

    if not path.name.endswith(_WRITABLE):
        raise InputError(f"Cannot write {path.name}. Give it one of the suffixes {', '.join(_WRITABLE)}.")
    with output_file(path) as staged:
        (write_nifti if has_suffix(path, _NIFTI) else write_itk_image)(array, affine, staged, unit=unit)
