"""Single-file images with a header, chosen by suffix."""

from pathlib import Path

import numpy as np

from cbctkit.errors import InputError
from cbctkit.io.metaimage import read_metaimage, write_metaimage
from cbctkit.io.nifti import read_nifti, write_nifti
from cbctkit.io.nrrd import read_nrrd, write_nrrd
from cbctkit.io.output import output_file
from cbctkit.io.stored import StoredImage

_READERS = {
    ".nii": read_nifti,
    ".nii.gz": read_nifti,
    ".mha": read_metaimage,
    ".mhd": read_metaimage,
    ".nrrd": read_nrrd,
    ".nhdr": read_nrrd,
}
_WRITERS = {".nii": write_nifti, ".nii.gz": write_nifti, ".mha": write_metaimage, ".nrrd": write_nrrd}
IMAGE_SUFFIXES = tuple(_READERS)


def suffix_of(path: Path) -> str:
    """In lower case; `.nii.gz` and `.ora.xml` count as one."""
    name = path.name.lower()
    return next((double for double in (".nii.gz", ".ora.xml") if name.endswith(double)), path.suffix.lower())


def read_image(path: Path) -> StoredImage:
    return _READERS[suffix_of(path)](path)


def write_image(array: np.ndarray, affine: np.ndarray, path: Path, *, unit: str | None = None) -> None:
    """Write `array` (k, j, i) atomically; `affine` maps (i, j, k) to RAS mm."""
    if suffix_of(path) not in _WRITERS:
        raise InputError(f"Cannot write {path.name}. Give it one of the suffixes {', '.join(_WRITERS)}.")
    with output_file(path) as staged:
        _WRITERS[suffix_of(path)](array, affine, staged, unit=unit)
