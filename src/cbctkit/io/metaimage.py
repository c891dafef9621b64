"""MetaImage (.mha, .mhd). ITK's own reader returns garbage for a damaged compressed file, so this one is used."""

import math
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np

from cbctkit.errors import InputError
from cbctkit.geometry import LPS_TO_RAS
from cbctkit.io.limits import reading
from cbctkit.io.stored import UNIT_KEY, StoredImage, itk_affine, itk_placement, volume_shape

_SIGNED = {"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8"}
_TYPES = {"MET_FLOAT": "f4", "MET_DOUBLE": "f8"} | {
    f"MET_{sign}{name}": code.replace("i", "u") if sign else code
    for name, code in _SIGNED.items()
    for sign in ("", "U")
}
_SYNONYMS = {
    "Origin": "Offset",
    "Position": "Offset",
    "Rotation": "TransformMatrix",
    "Orientation": "TransformMatrix",
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}


def read_metaimage(path: Path) -> StoredImage:
    with reading(path, "MetaImage"), path.open("rb") as file:
        header = _read_header(file)
        size = [int(count) for count in header["DimSize"].split()]
        shape = volume_shape(size, path, channels=int(header.get("ElementNumberOfChannels", 1)))
        if header.get("ElementType") not in _TYPES or not _is_set(header, "BinaryData", default=True):
            raise InputError(f"{path} must hold binary numbers of one of the types {', '.join(_TYPES)}.")
        if header["ElementDataFile"].upper() == "LOCAL":
            values = _read_values(file, header, math.prod(shape))
        else:
            with (path.parent / header["ElementDataFile"]).open("rb") as data_file:
                values = _read_values(data_file, header, math.prod(shape))
        return StoredImage(values.reshape(shape[::-1]), LPS_TO_RAS @ _affine(header, len(size)), header.get(UNIT_KEY))


def _read_header(file: BinaryIO) -> dict[str, str]:
    header = {}
    for _ in range(10_000):
        key, _, value = (part.strip() for part in file.readline(2**16).decode(errors="replace").partition("="))
        header[_SYNONYMS.get(key, key)] = value
        if key == "ElementDataFile" and "DimSize" in header:
            return header
    raise ValueError("its header has no DimSize or no ElementDataFile")


def _is_set(header: dict[str, str], key: str, *, default: bool = False) -> bool:
    return header.get(key, str(default))[:1] in "Tt1"


def _read_values(file: BinaryIO, header: dict[str, str], count: int) -> np.ndarray:
    dtype = np.dtype((">" if _is_set(header, "BinaryDataByteOrderMSB") else "<") + _TYPES[header["ElementType"]])
    size, skip = count * dtype.itemsize, int(header.get("HeaderSize", 0))
    start, end = file.tell(), file.seek(0, 2)
    start = max(end - size, 0) if skip == -1 else skip or start
    file.seek(start)
    if _is_set(header, "CompressedData"):
        inflater = zlib.decompressobj(wbits=47)
        data = inflater.decompress(file.read(), size + 1)
        if len(data) == size and inflater.eof:
            return np.frombuffer(data, dtype)
    elif size <= end - start <= size + 512:
        return np.fromfile(file, dtype, count)
    raise ValueError(f"its data do not fill the {header['DimSize'].replace(' ', ' × ')} voxels of its header")


def _affine(header: dict[str, str], axes: int) -> np.ndarray:
    def numbers(key: str, default: np.ndarray) -> np.ndarray:
        return np.array(header[key].split(), dtype=float).reshape(default.shape) if key in header else default

    spacing = numbers("ElementSpacing", numbers("ElementSize", np.ones(axes)))
    return itk_affine(numbers("Offset", np.zeros(axes)), spacing, numbers("TransformMatrix", np.eye(axes)).T)


def write_metaimage(array: np.ndarray, affine: np.ndarray, path: Path, *, unit: str | None = None) -> None:
    """Write `array` (k, j, i) as uncompressed float32."""
    origin, spacing, direction = itk_placement(LPS_TO_RAS @ affine)
    vectors = {
        "TransformMatrix": direction.T,
        "Offset": origin,
        "ElementSpacing": spacing,
        "DimSize": np.flip(array.shape),
    }
    lines = ["ObjectType = Image", "NDims = 3", "BinaryData = True", "BinaryDataByteOrderMSB = False"]
    lines += [f"{key} = {' '.join(f'{value:.17g}' for value in np.ravel(values))}" for key, values in vectors.items()]
    lines += [f"{UNIT_KEY} = {unit}"] if unit else []
    lines += ["ElementType = MET_FLOAT", "ElementDataFile = LOCAL", ""]
    with path.open("wb") as file:
        file.write("\n".join(lines).encode())
        file.write(np.ascontiguousarray(array, "<f4").data)
