"""Projections with their geometry, in and out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.geometry import LPS_TO_RAS, Trajectory
from cbctkit.images import Scan
from cbctkit.images.volume import require_finite
from cbctkit.io.arrays import read_stack, stack_files
from cbctkit.io.counts import air_level, check_line_integrals, line_integrals
from cbctkit.io.geometry_files import check_trajectory, placed_by_header, read_trajectory
from cbctkit.io.image_files import suffix_of, write_image
from cbctkit.io.limits import existing, read_text
from cbctkit.io.positions import in_patient_frame
from cbctkit.io.rtk import centered_panel, read_rtk_parameters, rtk_parameters, write_rtk_parameters
from cbctkit.io.stored import StoredImage, as_float32
from cbctkit.io.vendor import VENDOR_SUFFIXES, read_vendor_parameters, read_vendor_projections
from cbctkit.io.view_tables import write_cone_vectors
from cbctkit.io.volumes import warn_of


@dataclass(frozen=True, eq=False)
class ScanFile:
    """A scan, and what was noticed while reading it."""

    scan: Scan
    checks: list[Check]


def open_scan(
    projections: str | Path,
    geometry: str | Path,
    *,
    flat: str | Path | None = None,
    dark: str | Path | None = None,
    air: float | str | None = None,
    pixel_mm: ArrayLike | None = None,
    patient_position: str | None = None,
) -> ScanFile:
    """Read projections and their geometry, in any of the forms of docs/formats.md.

    The projections are line integrals, or counts if `flat` (images) or `air` (a count, or "auto") is given; `dark` is
    subtracted from both. `pixel_mm`, one pitch or (row, column), describes a centred detector where the files do not.
    `patient_position`, such as "HFS", turns the scanner's frame into the patient's.
    """
    geometry, fields = existing(geometry), [existing(path) for path in (flat, dark) if path is not None]
    files = stack_files(existing(projections), without=[geometry, *fields] if suffix_of(geometry) != ".ora.xml" else [])
    is_vendor = suffix_of(files[0]) in VENDOR_SUFFIXES
    if is_vendor and (dark is not None or air is not None):
        raise InputError("Vendors' formats are read as line integrals. Leave out --dark and --air; --flat is allowed.")
    stored = read_vendor_projections(files) if is_vendor else read_stack(files)
    trajectory = _trajectory(geometry, files, stored, _pitch(pixel_mm))
    array, checks = _in_view_order(stored, trajectory)
    if array.dtype.kind == "f":
        array = as_float32(array)
        require_finite(torch.from_numpy(array), "the projections")
    if is_vendor:
        array -= 0 if flat is None else _field(flat, array.shape)
    elif flat is None and air is None and dark is None:
        checks += check_line_integrals(array)
    else:
        array, count_checks = _from_counts(array, flat, dark, air)
        checks += count_checks
    checks += check_trajectory(trajectory)
    if patient_position is not None:
        trajectory = in_patient_frame(trajectory, patient_position)
    return ScanFile(Scan(torch.from_numpy(as_float32(array)), trajectory), checks)


def read_scan(projections: str | Path, geometry: str | Path, **options: Any) -> Scan:
    """The scan of `open_scan`, which lists the options; failed checks become warnings."""
    opened = open_scan(projections, geometry, **options)
    warn_of(opened.checks)
    return opened.scan


def write_scan(scan: Scan, projections: str | Path, geometry: str | Path) -> None:
    """Write MHA, NIfTI or NRRD projections, with an RTK geometry (.xml) or a cone_vec table (.csv)."""
    geometry, trajectory = Path(geometry), scan.trajectory
    if suffix_of(geometry) not in (".xml", ".csv"):
        raise InputError(f"Cannot write {geometry.name}. Give it the suffix .xml (RTK) or .csv (ASTRA's cone_vec).")
    parameters, panel = None, centered_panel(trajectory.detector_shape, tuple(trajectory.pixel_mm))
    if suffix_of(geometry) == ".xml":
        parameters, panel = rtk_parameters(trajectory)
    affine = np.eye(4)
    affine[:2, [0, 1, 3]] = panel
    write_image(scan.data.detach().cpu().numpy(), LPS_TO_RAS @ affine, Path(projections))
    if parameters is None:
        write_cone_vectors(trajectory, geometry)
    else:
        write_rtk_parameters(parameters, geometry)


def _pitch(pixel_mm: ArrayLike | None) -> np.ndarray | None:
    if pixel_mm is None:
        return None
    pitch = np.ravel(pixel_mm)
    if pitch.size not in (1, 2) or pitch.dtype.kind not in "iuf" or not (np.isfinite(pitch) & (pitch > 0)).all():
        raise InputError(f"The pixel size must be one positive number of mm, or two, but is {pixel_mm!r}.")
    return np.broadcast_to(pitch.astype(float), 2)


def _trajectory(path: Path, files: list[Path], stored: StoredImage, pixel_mm: np.ndarray | None) -> Trajectory:
    kind = suffix_of(files[0])
    is_xml = suffix_of(path) in (".xml", ".ora.xml")
    if (kind == ".ora.xml" and path.is_dir()) or (kind in VENDOR_SUFFIXES and is_xml and "<RTK" not in read_text(path)):
        return placed_by_header(read_vendor_parameters(path, files), stored, pixel_mm)
    if path.is_dir():
        raise InputError(f"The geometry must be a file, but {path} is a folder.")
    if is_xml:
        return placed_by_header(read_rtk_parameters(path), stored, pixel_mm)
    return read_trajectory(path, stored, pixel_mm)


def _in_view_order(stored: StoredImage, trajectory: Trajectory) -> tuple[np.ndarray, list[Check]]:
    """(views, rows, columns), where a bare array may be in ASTRA's order, (rows, views, columns)."""
    array = stored.array
    if array.shape != trajectory.shape == array.swapaxes(0, 1).shape:
        return array.swapaxes(0, 1), [Check("axes", True, "The array was read as (rows, views, columns).")]
    if len(array) != len(trajectory):
        raise InputError(
            f"The projections have shape {array.shape}, which is {len(array)} views, but the geometry has "
            f"{len(trajectory)}. Check that both files come from one acquisition."
        )
    if stored.voxel_to_world is None and array.shape[0] == array.shape[1]:
        totals = array.sum(axis=2, dtype=float)  # every view holds about the same total; rows do not
        if totals.sum(axis=1).std() > 3 * totals.sum(axis=0).std() + 1e-3 * abs(totals.sum()) / len(totals):
            message = "The array was read as (views, rows, columns), but looks like (rows, views, columns)."
            return array, [Check("axes", False, f"{message} If it is, swap its first two axes.")]
    return array, []


def _field(path: str | Path, shape: tuple[int, ...]) -> np.ndarray:
    """The mean (rows, columns) of the images at `path`."""
    files = stack_files(existing(path))
    array = (read_vendor_projections if suffix_of(files[0]) in VENDOR_SUFFIXES else read_stack)(files).array
    if array.shape[1:] != shape[1:]:
        raise InputError(f"{path} has images of {array.shape[1:]} pixels, but the projections have {shape[1:]}.")
    field = array.mean(axis=0, dtype=np.float64).astype(np.float32)
    require_finite(torch.from_numpy(field), str(path))
    return field


def _from_counts(
    counts: np.ndarray, flat: str | Path | None, dark: str | Path | None, air: float | str | None
) -> tuple[np.ndarray, list[Check]]:
    if (flat is None) == (air is None):
        raise InputError("Counts need one of --flat and --air, with --dark if there is a dark field.")
    offset = np.zeros(counts.shape[1:], np.float32) if dark is None else _field(dark, counts.shape)
    if flat is not None:
        return line_integrals(counts, _field(flat, counts.shape), offset)
    try:
        level = air_level(counts, offset) if air == "auto" else float(str(air)) - float(np.median(offset))
    except ValueError:
        level = np.nan
    if not 0 < level < np.inf:
        raise InputError(f"The air level must be a count above the dark level, or 'auto', but is {air!r}.")
    array, checks = line_integrals(counts, offset + level, offset)
    return array, [*checks, Check("air level", True, f"Air was taken to read {level:.6g} above dark.", level)]
