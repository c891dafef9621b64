"""Stacks of detector images: one file, or a folder with one file for each view."""

import re
import zipfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from cbctkit.errors import InputError
from cbctkit.io.image_files import IMAGE_SUFFIXES, read_image, suffix_of
from cbctkit.io.limits import MAX_FILES, reading, require_bytes, require_shape
from cbctkit.io.stored import StoredImage
from cbctkit.io.vendor import VENDOR_SUFFIXES
from cbctkit.progress import track

_TIFF, NUMPY_SUFFIXES = (".tif", ".tiff"), (".npy", ".npz")
_SUFFIXES = (*IMAGE_SUFFIXES, *_TIFF, *NUMPY_SUFFIXES, *VENDOR_SUFFIXES)


def stack_files(path: Path, *, without: Collection[Path] = ()) -> list[Path]:
    """`path` itself, or the images of that folder in natural order (2 before 10)."""
    files = [path] if path.is_file() else path.glob("[!.]*")
    excluded = {file.resolve() for file in without}
    files = [
        file for file in files if suffix_of(file) in _SUFFIXES and (file == path or file.resolve() not in excluded)
    ]
    files = [file for file in files if suffix_of(file) == ".ora.xml"] or files  # they name their images
    kinds = sorted({suffix_of(file).replace(".tiff", ".tif") for file in files})
    if len(kinds) != 1:
        raise InputError(
            f"{path} must be a file, or a folder of files, of one of the kinds {' '.join(_SUFFIXES)}"
            + (f", but it mixes {' and '.join(kinds)}. Name one file, or separate them." if kinds else ".")
        )
    if len(files) > MAX_FILES:
        raise InputError(f"{path} holds {len(files)} images, past the limit of {MAX_FILES}.")
    return sorted(files, key=_natural_order)


def _natural_order(file: Path) -> list[str | float]:
    parts = re.split(r"(\d+(?:\.\d+)?)", file.name.lower())
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def read_stack(files: list[Path]) -> StoredImage:
    """An array (views, rows, columns), placed by the first file's header if it has one."""
    first = _read_file(files[0])
    if len(files) == 1:
        return first
    require_shape((len(files), *first.array.shape), files[0].parent)
    array = np.empty((len(files), *first.array.shape), first.array.dtype)
    for index in track(range(len(files)), "Reading projections"):
        image = _read_file(files[index]).array
        if image.shape != first.array.shape or image.dtype != first.array.dtype:
            raise InputError(
                f"{files[index]} holds {image.dtype} of shape {image.shape}, but {files[0].name} holds "
                f"{first.array.dtype} of shape {first.array.shape}. Keep only the projections in that folder."
            )
        array[index] = image
    return replace(first, array=array.reshape(-1, *array.shape[2:]))


def _read_file(path: Path) -> StoredImage:
    if suffix_of(path) in IMAGE_SUFFIXES:
        return read_image(path)
    array = _read_tiff(path) if suffix_of(path) in _TIFF else read_numpy(path)
    if array.ndim not in (2, 3):
        raise InputError(f"{path} must hold (views, rows, columns) or one image, but has shape {array.shape}.")
    return StoredImage(array.reshape(-1, *array.shape[-2:]))


def _read_tiff(path: Path) -> np.ndarray:
    import tifffile

    with reading(path, "TIFF"), tifffile.TiffFile(path) as tiff:
        if tiff.pages.first.samplesperpixel > 1 and tiff.pages.first.planarconfig == 1:
            raise InputError(f"{path} is a colour image. Give the detector's grey values.")
        require_shape([sum(series.size for series in tiff.series)], path)
        arrays = [series.asarray() for series in tiff.series]
        return arrays[0] if len(arrays) == 1 else np.concatenate([a.reshape(-1, *a.shape[-2:]) for a in arrays])


def read_numpy(path: Path) -> np.ndarray:
    """The numbers of a .npy file, or of a .npz file with one array. Pickled objects are refused."""
    with reading(path, "a NumPy array of numbers"):
        if not zipfile.is_zipfile(path):
            mapped = np.lib.format.open_memmap(path, "r")
            require_shape(mapped.shape, path)
            return _real(np.array(mapped), path)
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if len(members) != 1:
                raise InputError(f"{path} must hold one array, but holds {len(members)}. Save the wanted one alone.")
            require_bytes(members[0].file_size, f"The contents of {path}")
            with archive.open(members[0]) as stream:
                version = np.lib.format.read_magic(stream)
                reader = np.lib.format.read_array_header_1_0 if version[0] == 1 else np.lib.format.read_array_header_2_0
                shape, _, dtype = reader(stream)
                require_shape(shape, path)
                _real(np.empty(0, dtype), path)
                stream.seek(0)
                return np.lib.format.read_array(stream, allow_pickle=False)


def _real(array: np.ndarray, path: Path) -> np.ndarray:
    if array.dtype.kind not in "iuf":
        raise InputError(f"{path} must hold real numbers, but holds {array.dtype}. Pickled objects are never loaded.")
    return array
