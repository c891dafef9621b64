"""Any geometry file as a `Trajectory`."""

from pathlib import Path

import numpy as np

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.geometry import LPS_TO_RAS, Trajectory
from cbctkit.io.arrays import NUMPY_SUFFIXES, read_numpy
from cbctkit.io.circle import circle_trajectory, read_document
from cbctkit.io.image_files import suffix_of
from cbctkit.io.limits import reading
from cbctkit.io.rtk import centered_panel, rtk_trajectory
from cbctkit.io.stored import StoredImage
from cbctkit.io.tables import read_table
from cbctkit.io.view_tables import is_well_inside, isocenter_pixel, named_columns, table_trajectory, view_rows


def placed_by_header(parameters: np.ndarray, stored: StoredImage, pixel_mm: np.ndarray | None) -> Trajectory:
    """RTK's `parameters`, with the pixels where the projections' header puts them; `pixel_mm` centres them instead."""
    shape = stored.array.shape[1:]
    panel = _header_panel(stored) if pixel_mm is None else centered_panel(shape, tuple(pixel_mm))
    if panel is None:
        raise InputError("An RTK geometry holds no pixel size, and these projections have none. Pass --pixel-mm.")
    return rtk_trajectory(parameters, shape, panel)


def _header_panel(stored: StoredImage) -> np.ndarray | None:
    """The 2×3 map from (column, row, 1) to detector mm."""
    if stored.voxel_to_world is None:
        return None
    return (LPS_TO_RAS @ stored.voxel_to_world)[:2, [0, 1, 3]]


def read_trajectory(path: Path, stored: StoredImage, pixel_mm: np.ndarray | None) -> Trajectory:
    """A circle's description, a cone_vec table or projection matrices, for the projections `stored`."""
    shape, panel = stored.array.shape, _header_panel(stored)
    if suffix_of(path) in (".yaml", ".yml", ".json"):
        document = read_document(path)
        if isinstance(document, tuple):
            if pixel_mm is None and panel is not None and not np.array_equal(np.abs(panel), np.eye(2, 3)):
                pixel_mm = np.linalg.norm(panel[:, 1::-1], axis=0)
            return circle_trajectory(document, shape, pixel_mm, path)
        with reading(path, "a circle's keys or a list of views"):
            table = np.array(document, dtype=float)
    else:
        table = read_numpy(path).astype(float) if suffix_of(path) in NUMPY_SUFFIXES else read_table(path, named_columns)
    rows = view_rows(table, path)
    in_astra_order = shape[0] != len(rows) == shape[1] and stored.voxel_to_world is None
    return table_trajectory(rows, shape[::2] if in_astra_order else shape[1:], pixel_mm, panel, path)


def check_trajectory(trajectory: Trajectory) -> list[Check]:
    """Signs of angles in the wrong unit, and of a detector in the wrong place."""
    normals, messages = trajectory.normals, []
    steps_deg = np.degrees(np.arccos(np.clip((normals[1:] * normals[:-1]).sum(axis=1), -1, 1)))
    if len(trajectory) >= 8 and 0.01 < steps_deg.sum() < 7:
        messages.append(f"The views span only {steps_deg.sum():.2g}°. Were radians given as degrees?")
    elif len(trajectory) >= 8 and np.median(steps_deg) > 25 and steps_deg.sum() > 4 * 360:
        messages.append(f"Successive views are {np.median(steps_deg):.0f}° apart. Were degrees given as radians?")
    if steps_deg.sum() > 30:
        pixel = isocenter_pixel(trajectory.world_to_pixel)
        if min(trajectory.detector_shape) > 4 and (np.abs(pixel) < 0.51).all():
            raise InputError(
                "The isocentre projects onto the detector's corner. Give the projections' header its origin, or pass "
                "--pixel-mm to centre the detector. Without a header, projection matrices must lead to pixel indices."
            )
        if not is_well_inside(pixel, trajectory.detector_shape):
            messages.append(
                "The isocentre projects to the detector's edge or past it. Check the offsets and pixel size."
            )
    return [Check("geometry", False, message) for message in messages]
