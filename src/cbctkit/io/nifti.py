"""NIfTI images."""

import gzip
import math
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.io.limits import MAX_DEFLATE_RATIO, reading
from cbctkit.io.stored import UNIT_KEY, StoredImage, is_sheared, volume_shape

_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}
_BLOCK_BYTES = 2**20


def read_nifti(path: Path) -> StoredImage:
    import nibabel

    with reading(path, "NIfTI"):
        image: Any = nibabel.load(path, mmap=False)
        header, dtype = image.header, image.get_data_dtype()
        shape = volume_shape(image.shape, path, channels=len(dtype) or 1 + (dtype.kind == "c"))
        compressed = path.suffix.lower() == ".gz"
        if math.prod(shape) * dtype.itemsize > path.stat().st_size * (MAX_DEFLATE_RATIO if compressed else 1):
            raise InputError(f"{path} is too short for its shape {image.shape}. Check that the file is complete.")
        if compressed:
            with gzip.open(path) as stream:
                array = np.asanyarray(image.from_stream(stream).dataobj)
                stream.read(2**16)  # the checksum is verified at the end
        else:
            array = np.asanyarray(image.dataobj)
        affine = image.affine.copy()
        affine[:3] *= _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
        key, _, unit = header["descrip"].item().decode("latin-1").partition("=")
        array = array.reshape(shape, order="F").T
        return StoredImage(array, affine, unit if key == UNIT_KEY else None, _orientation_checks(header))


def _orientation_checks(header: Any) -> list[Check]:
    if not header["sform_code"] and not header["qform_code"]:
        message = "The NIfTI file has neither sform nor qform, so its position is unknown and it may be mirrored."
    elif header["sform_code"] and header["qform_code"] and not _forms_agree(header.get_sform(), header.get_qform()):
        message = "The NIfTI file's sform and qform disagree. The sform was used; other tools may use the qform."
    else:
        return []
    return [Check("orientation", False, message)]


def _forms_agree(sform: np.ndarray, qform: np.ndarray) -> bool:
    return is_sheared(sform) or np.allclose(sform, qform, atol=0.01 * np.abs(sform[:3, :3]).max())


def write_nifti(array: np.ndarray, affine: np.ndarray, path: Path, *, unit: str | None = None) -> None:
    """Write `array` (k, j, i), or a vector image (3, k, j, i)."""
    import nibabel

    is_vector = array.ndim == 4
    header = nibabel.Nifti1Header()
    header.set_data_dtype(array.dtype)
    header.set_data_shape((*array.shape[:0:-1], 1, 3) if is_vector else array.shape[::-1])
    header.set_intent("vector" if is_vector else "none")
    header.set_xyzt_units("mm")
    header.set_sform(affine, code="scanner")
    header.set_qform(affine, code="unknown" if is_sheared(affine) else "scanner")
    header["descrip"] = f"{UNIT_KEY}={unit}" if unit else ""
    header["vox_offset"] = 352
    head, body = header.binaryblock + bytes(4), np.ascontiguousarray(array).data.cast("B")
    with path.open("wb") as file:
        if path.suffix.lower() == ".gz":
            _write_gzip(file, head, body)
        else:
            file.writelines([head, body])


def _write_gzip(file: BinaryIO, head: bytes, body: memoryview) -> None:
    """One gzip member from blocks that are deflated in parallel."""
    blocks = [memoryview(head), *(body[start : start + _BLOCK_BYTES] for start in range(0, len(body), _BLOCK_BYTES))]
    file.write(b"\x1f\x8b\x08" + bytes(6) + b"\xff")
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        file.writelines(pool.map(_deflated, blocks))
    last_block = b"\x03\x00"
    file.write(last_block + struct.pack("<II", zlib.crc32(body, zlib.crc32(head)), (len(head) + len(body)) % 2**32))


def _deflated(block: memoryview) -> bytes:
    """Noisy floats barely shrink and are slow to deflate, so a block with few repeated words is stored as it is."""
    words = np.frombuffer(block[: len(block) // 4 * 4], np.uint32)
    redundant = np.count_nonzero((words[1:] == words[:-1]) | (words[1:] & 0xFF == 0)) > len(words) / 2
    compressor = zlib.compressobj(level=int(redundant), wbits=-15)
    return compressor.compress(block) + compressor.flush(zlib.Z_SYNC_FLUSH)
