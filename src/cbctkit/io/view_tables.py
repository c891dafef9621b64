"""Geometry as twelve numbers for each view: ASTRA's `cone_vec` vectors, or 3×4 projection matrices. Both are in LPS."""

import re
from pathlib import Path

import numpy as np

from cbctkit.errors import InputError
from cbctkit.geometry import LPS_TO_RAS, Trajectory
from cbctkit.io.output import output_file

_VECTORS = {"source": "s|src|source", "detector": "d|det|detector(?:cent(?:er|re))?", "u": "u", "v": "v"}
_COLUMNS = [f"{vector}_{axis}" for vector in _VECTORS for axis in "xyz"]


def view_rows(values: np.ndarray, path: Path) -> np.ndarray:
    """(views, 12), from one line for each view, three lines for each matrix, or an array (views, 3, 4)."""
    if values.ndim == 2 and values.shape[1] == 13 and (np.diff(values[:, 0]) == 1).all():
        return values[:, 1:]
    is_stacked = values.ndim == 2 and values.shape[1] == 4 and len(values) % 3 == 0
    if not is_stacked and values.shape[1:] not in ((12,), (3, 4), (4, 3)):
        raise InputError(
            f"{path} must hold 12 numbers for each view (a cone_vec row or a 3×4 matrix), but has shape {values.shape}."
        )
    return values.reshape(-1, 12)


def named_columns(header: list[str]) -> list[int] | None:
    """Where a header such as srcX, ..., dX, ..., vZ has the twelve columns of a cone_vec table."""
    if sum(bool(re.search(r"(?<![a-z])(cm|m|um|µm)\W*$", name.lower())) for name in header) >= 3:
        raise InputError("The geometry table's header names another unit than mm. Convert its lengths to mm.")
    names = [re.sub(r"[^a-z]|mm\W*$", "", name.lower()) for name in header]
    patterns = [f"(?:{spellings}){axis}" for spellings in _VECTORS.values() for axis in "xyz"]
    found = [[index for index, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in patterns]
    return [indices[0] for indices in found] if all(len(indices) == 1 for indices in found) else None


def table_trajectory(
    rows: np.ndarray, detector_shape: tuple[int, ...], pixel_mm: np.ndarray | None, panel: np.ndarray | None, path: Path
) -> Trajectory:
    """The numbers tell which form they are: only one reading gives a rigid panel of rectangular pixels.

    `panel` is the map from (column, row, 1) to detector mm in the projections' header, if they have one.
    """
    if not np.isfinite(rows).all():
        raise InputError(f"View {np.argwhere(~np.isfinite(rows))[0, 0]} of {path} holds NaN or infinity.")
    vectors, matrices = rows.reshape(-1, 4, 3), rows.reshape(-1, 3, 4)
    if not _is_panel(vectors) and (np.linalg.cond(matrices[:, :, :3]) < 1e12).all():
        vectors = _matrix_vectors(_to_pixels(matrices, detector_shape, panel), detector_shape, pixel_mm)
    if not _is_panel(vectors):
        raise InputError(
            f"{path} is neither a cone_vec table (source, detector centre, column step, row step) nor 3×4 projection "
            "matrices: read either way, its pixels are not the same rectangles in every view. Check its columns."
        )
    return Trajectory(detector_shape, vectors).moved(LPS_TO_RAS)


def _is_panel(vectors: np.ndarray) -> bool:
    pitches = np.linalg.norm(vectors[:, 2:], axis=2)
    typical = np.median(pitches, axis=0)
    return bool(
        typical.max() < 50 * typical.min()
        and (np.abs(pitches - typical) < 0.25 * typical).all()
        and (np.abs((vectors[:, 2] * vectors[:, 3]).sum(axis=1)) < 0.1 * pitches.prod(axis=1)).all()
        and (np.linalg.norm(vectors[:, 1] - vectors[:, 0], axis=1) > 2 * typical.max()).all()
    )


def _to_pixels(matrices: np.ndarray, detector_shape: tuple[int, ...], panel: np.ndarray | None) -> np.ndarray:
    """RTK's matrices lead to detector mm. They are known by where they put the isocentre if read as pixel indices."""
    if panel is None or is_well_inside(isocenter_pixel(matrices), detector_shape):
        return matrices
    converted = np.linalg.inv(np.vstack([panel, [0, 0, 1]])) @ matrices
    return converted if is_well_inside(isocenter_pixel(converted), detector_shape) else matrices


def isocenter_pixel(matrices: np.ndarray) -> np.ndarray:
    """The median (row, column) of the point that the views look at."""
    pixels = matrices @ np.append(_meeting_point(matrices), 1)
    return np.median(pixels[:, 1::-1] / pixels[:, 2:], axis=0)


def is_well_inside(pixel: np.ndarray, detector_shape: tuple[int, ...]) -> bool:
    share = (pixel + 0.5) / detector_shape
    return bool((np.abs(share - 0.5) < np.maximum(0.49 - 1 / np.array(detector_shape), 0.25)).all())


def _matrix_vectors(matrices: np.ndarray, detector_shape: tuple[int, ...], pixel_mm: np.ndarray | None) -> np.ndarray:
    """A matrix to (column, row) fixes the rays, but neither their sign nor how far along them the detector lies."""
    matrices = matrices / np.linalg.norm(matrices[:, 2, :3], axis=1)[:, None, None]
    pixel_to_ray = np.linalg.inv(matrices[:, :, :3])
    sources = -(pixel_to_ray @ matrices[:, :, 3:])[..., 0]
    depths = matrices[:, 2] @ np.append(_meeting_point(matrices), 1)
    pitch_per_depth = np.linalg.norm(pixel_to_ray[:, :, 0], axis=1)
    pitch = 2 * np.median(np.abs(depths) * pitch_per_depth) if pixel_mm is None else pixel_mm[1]
    pixel_to_ray *= (np.sign(depths) * pitch / pitch_per_depth)[:, None, None]
    centers = sources + pixel_to_ray @ [(detector_shape[1] - 1) / 2, (detector_shape[0] - 1) / 2, 1]
    return np.stack([sources, centers, pixel_to_ray[:, :, 0], pixel_to_ray[:, :, 1]], axis=1)


def _meeting_point(matrices: np.ndarray) -> np.ndarray:
    """The point nearest to the detector's normals through the sources; of many, the one nearest the origin."""
    sources = -np.linalg.solve(matrices[:, :, :3], matrices[:, :, 3:])
    directions = matrices[:, 2, :3] / np.linalg.norm(matrices[:, 2, :3], axis=1, keepdims=True)
    across = np.eye(3) - directions[:, :, None] * directions[:, None]
    return np.linalg.lstsq(across.sum(axis=0), (across @ sources).sum(axis=0)[:, 0], rcond=1e-4)[0]


def write_cone_vectors(trajectory: Trajectory, path: Path) -> None:
    with output_file(path) as staged:
        rows = trajectory.moved(LPS_TO_RAS).vectors.reshape(-1, 12)
        np.savetxt(staged, rows, fmt="%.15g", delimiter=",", header=",".join(_COLUMNS), comments="")
