"""The DICOM files of a folder, a zip or a single path. Zips are read in place and never unpacked."""

import io
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import pydicom
from pydicom.uid import DeflatedExplicitVRLittleEndian

from cbctkit.errors import InputError
from cbctkit.io.limits import MAX_FILES, reading, require_bytes

_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")  # how a file without a preamble starts


@dataclass(frozen=True, eq=False)
class DicomFile:
    name: str
    open: Callable[[], IO[bytes]]

    def is_dicom(self) -> bool:
        with reading(self.name, "DICOM"), self.open() as stream:
            start = stream.read(132)
        return start[128:] == b"DICM" or start[:2] in _FIRST_GROUPS

    def header(self) -> pydicom.Dataset:
        with reading(self.name, "DICOM"), self.open() as stream:
            _require_bounded_inflation(stream, self.name)
            return pydicom.dcmread(stream, stop_before_pixels=True, force=True)  # type: ignore[arg-type]

    def dataset(self) -> pydicom.Dataset:
        with reading(self.name, "DICOM"), self.open() as stream:
            dataset = pydicom.dcmread(io.BytesIO(stream.read()), force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
        return dataset


def quietly() -> warnings.catch_warnings:
    """pydicom warns of every irregular value and quotes it, patients' names included."""
    return warnings.catch_warnings(action="ignore")


@contextmanager
def dicom_files(path: Path) -> Iterator[list[DicomFile]]:
    """Files that are not DICOM, and hidden ones, are left out."""
    with quietly():
        if path.is_dir():
            paths = sorted(file for file in path.rglob("[!.]*") if file.is_file())
            yield _dicom_among([DicomFile(str(file), partial(_opened, file)) for file in paths], path)
        elif (single := DicomFile(str(path), partial(_opened, path))).is_dicom():
            yield [single]
        elif path.suffix.lower() == ".zip" or zipfile.is_zipfile(path):
            with reading(path, "a zip archive"):
                archive = zipfile.ZipFile(path)
            with archive:
                yield _dicom_among(_members(archive, path), path)
        else:
            raise InputError(f"{path} is not DICOM, and its suffix is not that of NIfTI, MetaImage or NRRD.")


def _opened(path: Path) -> IO[bytes]:
    return path.open("rb")


def _members(archive: zipfile.ZipFile, path: Path) -> list[DicomFile]:
    members = [entry for entry in archive.infolist() if not entry.is_dir() and Path(entry.filename).name[:1] != "."]
    require_bytes(sum(member.file_size for member in members), f"The contents of {path}")
    members.sort(key=lambda member: member.filename)
    return [DicomFile(f"{member.filename!r} in {path}", partial(archive.open, member)) for member in members]


def _dicom_among(files: list[DicomFile], path: Path) -> list[DicomFile]:
    if len(files) > MAX_FILES:
        raise InputError(f"{path} holds {len(files)} files, past the limit of {MAX_FILES}. Give one series' folder.")
    return [file for file in files if file.is_dicom()]


def _require_bounded_inflation(stream: IO[bytes], name: str) -> None:
    """pydicom inflates a deflated file in one piece, so its size is measured first."""
    start = stream.read(1024)
    if DeflatedExplicitVRLittleEndian.encode() in start:
        stream.seek(144 + struct.unpack_from("<I", start, 140)[0])
        inflater, size = zlib.decompressobj(wbits=-15), 0
        while (chunk := stream.read(2**16)) and not inflater.eof:
            size += len(inflater.decompress(chunk))
            require_bytes(size, f"Inflating {name}")
    stream.seek(0)
