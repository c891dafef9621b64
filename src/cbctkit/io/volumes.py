"""Volumes in and out."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

import numpy as np
import torch

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.geometry import Grid
from cbctkit.images import Unit, Volume
from cbctkit.io.image_files import IMAGE_SUFFIXES, read_image, suffix_of, write_image
from cbctkit.io.limits import existing
from cbctkit.io.stored import as_float32, reversed_axes
from cbctkit.io.units import with_unit

if TYPE_CHECKING:
    from cbctkit.io.dicom.series import DicomSeries


@dataclass(frozen=True, eq=False)
class VolumeFile:
    """A volume, what was noticed while reading it, and its DICOM headers if it came from DICOM."""

    volume: Volume
    checks: list[Check]
    dicom: "DicomSeries | None" = None


def open_volume(path: str | Path, *, unit: Unit | None = None, series: str | int | None = None) -> VolumeFile:
    """Read NIfTI, MHA, NRRD, or DICOM as a folder, a zip or one file.

    With `unit="HU"` or `"1/mm"` the volume is converted to that unit, or refused if it cannot be in it. By default
    it is in the unit that the file declares, else in HU if it has air near -1000, else "arbitrary".
    `series` picks one DICOM series or acquisition, as the error message lists them.
    """
    path, dicom = existing(path), None
    if path.is_file() and suffix_of(path) in IMAGE_SUFFIXES:
        if series is not None:
            raise InputError(f"{path} is not DICOM, so it has no series to pick. Leave the series option out.")
        stored = read_image(path)
    else:
        from cbctkit.io.dicom.series import read_series

        stored, dicom = read_series(path, series)
    data = reversed_axes(torch.from_numpy(as_float32(stored.array)))
    declared = cast(Unit, stored.unit if stored.unit in get_args(Unit) else "arbitrary")
    try:
        volume = Volume(data, Grid(data.shape, cast(np.ndarray, stored.voxel_to_world)), declared)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if stored.unit == "arbitrary" and unit in ("HU", "1/mm"):
        raise InputError(f"{path} must be a CT, but its header says that its values are not HU. Give a CT series.")
    volume, checks = with_unit(volume, "arbitrary" if stored.unit == "arbitrary" else unit, path)
    return VolumeFile(volume, stored.checks + checks, dicom)


def read_volume(path: str | Path, *, unit: Unit | None = None, series: str | int | None = None) -> Volume:
    """The volume of `open_volume`; failed checks become warnings."""
    opened = open_volume(path, unit=unit, series=series)
    warn_of(opened.checks)
    return opened.volume


def write_volume(volume: Volume, path: str | Path) -> None:
    """Write float32 NIfTI, MHA or NRRD atomically. The header records the unit."""
    array = reversed_axes(volume.data.detach()).cpu().numpy()
    write_image(array, volume.grid.voxel_to_world, Path(path), unit=None if volume.unit == "arbitrary" else volume.unit)


def warn_of(checks: list[Check]) -> None:
    for check in checks:
        if not check.passed:
            warnings.warn(check.message, stacklevel=3)
