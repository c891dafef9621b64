"""Numba kernels.

Bilinear interpolation reads a stack of images as *cells*: (images, rows + 2, columns + 2, 4), where the cell between
four pixels holds their values and the border fades to zero. One 16-byte load then serves a sample, and one 16-byte
addition serves its transpose.
"""

from typing import Any

import numpy as np
from numba import njit

from cbctkit.projection import lanes
from cbctkit.projection.lanes import WIDTH, maximum, minimum, multiply_add, where

BLOCK = 8  # neighbouring lines, taken together so that their cells stay in the cache
Lanes = Any
_STRIDED, _STACK, _CELLS = "f4[:, :, :]", "f4[:, :, ::1]", "f4[:, :, :, ::1]"
_inlined = njit(inline="always", error_model="numpy")


def _kernel(*argument_types: str) -> Any:
    return njit(f"void({', '.join(argument_types)})", nogil=True, cache=True, error_model="numpy")


@_kernel(_STRIDED, _CELLS, "i8", "i8")
def fill_cells(images: np.ndarray, cells: np.ndarray, start: int, stop: int) -> None:
    """Write the cells' rows from `start` to `stop`. What lies left and right of the images must be zero already."""
    count, rows, columns = images.shape
    for row in range(start, stop):
        for image in range(count):
            upper, lower = images[image, min(max(row - 1, 0), rows - 1)], images[image, min(row, rows - 1)]
            left, right = cells[image, row], cells[image, row, 1:]
            for column in range(columns):
                right[column, 0] = left[column, 1] = upper[column] if 0 < row <= rows else 0
                right[column, 2] = left[column, 3] = lower[column] if row < rows else 0


@_kernel(_CELLS, _STRIDED)
def fold_cells(cells: np.ndarray, images: np.ndarray) -> None:
    """The transpose of `fill_cells`, added to `images`."""
    count, rows, columns = images.shape
    for row in range(rows):
        for image in range(count):
            line, above, below = images[image, row], cells[image, row], cells[image, row + 1]
            for column in range(columns):
                line[column] += (above[column, 3] + above[column + 1, 2]) + (below[column, 1] + below[column + 1, 0])


@_inlined
def _locate(position: Lanes, cell_count: int) -> tuple[Lanes, Lanes]:
    """The cell and the fraction of it for positions counted in cells. Outliers and NaN go to the zero border."""
    position = minimum(maximum(position, 0), cell_count - 1)
    cell = lanes.floor(position)
    return cell, position - cell


@_inlined
def _new_plan(cells: np.ndarray) -> np.ndarray:
    """Room for one weighted sample per image and lane, on a cache-line boundary.

    Planning all samples before reading any keeps the long chains of arithmetic out of the way of the loads.
    """
    room = np.empty((4 * len(cells) + 1) * WIDTH, np.float32)
    skip = -np.int64(room.ctypes.data) % 64 // 4
    return room[skip : skip + 4 * len(cells) * WIDTH].reshape((len(cells), 4, WIDTH))


@_inlined
def _plan_sample(
    plan: np.ndarray, shape: tuple[int, ...], image: int, row: Lanes, column: Lanes, weight: Lanes
) -> None:
    cell_row, down = _locate(row, shape[1])
    cell_column, across = _locate(column, shape[2])
    lanes.put(plan, image, 0, lanes.cell_offsets(cell_row, cell_column, shape[2]))
    lanes.put(plan, image, 1, down)
    lanes.put(plan, image, 2, across)
    lanes.put(plan, image, 3, weight)


@_inlined
def _exchange(cells: np.ndarray, plan: np.ndarray, start: int, stop: int, values: Lanes, transpose: bool) -> Lanes:
    """`values` plus the planned samples or, with `transpose`, `values` unchanged and spread over those samples."""
    for image in range(start, stop):
        down, across, weight = lanes.get(plan, image, 1), lanes.get(plan, image, 2), lanes.get(plan, image, 3)
        if transpose:
            whole = values * weight
            lower = whole * down
            upper = whole - lower
            b, d = upper * across, lower * across
            lanes.add_to_cells(cells, image, plan, (upper - b, b, lower - d, d))
        else:
            a, b, c, d = lanes.read_cells(cells, image, plan)
            upper, lower = multiply_add(across, b - a, a), multiply_add(across, d - c, c)
            values = multiply_add(multiply_add(down, lower - upper, upper), weight, values)
    return values


@_inlined
def _ray(rays: np.ndarray, view: int, axis: int, entry: int, row: int, columns: Lanes) -> Lanes:
    offset = rays[view, axis, entry + 1] * np.float32(row) + rays[view, axis, entry + 2]
    return multiply_add(columns, rays[view, axis, entry], offset)


@_inlined
def _crossing(at_zero: Lanes, slope: Lanes, cell_count: int) -> tuple[Lanes, Lanes]:
    """The slices at which rays enter and leave the cells along one axis."""
    inverse = 1 / where(lanes.absolute(slope) > 1e-9, slope, 1e-9)
    near, far = (0 - at_zero) * inverse, (cell_count - 1 - at_zero) * inverse
    return minimum(near, far), maximum(near, far)


@_kernel(_CELLS, "i8", "i8", _STACK, "i8[::1]", _STACK, "i8", "i8", "b1")
def trace_rays(
    cells: np.ndarray,
    first_slice: int,
    axis: int,
    rays: np.ndarray,
    views: np.ndarray,
    projections: np.ndarray,
    start: int,
    stop: int,
    transpose: bool,
) -> None:
    """Joseph's method in a slab of slices across `axis`, for the rays that are steepest along it.

    Adds to the detector rows from `start` to `stop` or, with `transpose`, from them to the cells. `rays` has that
    axis first; ties between axes go to the one that comes first in the volume.
    """
    plan, shape = _new_plan(cells), cells.shape
    for block in range(start, stop, BLOCK):
        for view in views:
            source = rays[view, 0, 0] - np.float32(first_slice)
            for column in range(0, projections.shape[2], WIDTH):
                columns = lanes.counting_from(column)
                for row in range(block, min(block + BLOCK, stop)):
                    along = _ray(rays, view, 0, 1, row, columns)
                    down, across = _ray(rays, view, 1, 1, row, columns), _ray(rays, view, 2, 1, row, columns)
                    steep, second, third = lanes.absolute(along), lanes.absolute(down), lanes.absolute(across)
                    driven = (steep > second if axis > 0 else steep >= second) * (projections.shape[2] > columns)
                    driven = driven * (steep > third if axis > 1 else steep >= third)
                    if lanes.highest(driven) == 0:
                        continue
                    inverse = 1 / where(driven, along, 1)
                    down, across = down * inverse, across * inverse
                    top = multiply_add(down, -source, rays[view, 1, 0] + np.float32(1))
                    left = multiply_add(across, -source, rays[view, 2, 0] + np.float32(1))
                    enter_rows, leave_rows = _crossing(top, down, cells.shape[1])
                    enter_columns, leave_columns = _crossing(left, across, cells.shape[2])
                    enter = maximum(maximum(enter_rows, enter_columns), where(along > 0, max(source, 0), 0))
                    leave = minimum(minimum(leave_rows, leave_columns), where(along > 0, len(cells), source))
                    driven = driven * (leave >= enter)
                    first = int(np.ceil(lanes.lowest(where(driven, minimum(enter, len(cells)), len(cells)))))
                    last = int(lanes.highest(where(driven, minimum(leave, len(cells) - 1), -1)))
                    if first > last:
                        continue

                    values = lanes.load(projections, view, row, column)
                    x, y = _ray(rays, view, 0, 4, row, columns), _ray(rays, view, 1, 4, row, columns)
                    z = _ray(rays, view, 2, 4, row, columns)
                    step_mm = lanes.sqrt(x * x + y * y + z * z) * lanes.absolute(inverse) * driven
                    for k in range(first, last + 1):
                        weight = where((np.float32(k) - source) * along >= 0, step_mm, 0)
                        _plan_sample(plan, shape, k, multiply_add(down, k, top), multiply_add(across, k, left), weight)
                    values = _exchange(cells, plan, first, last + 1, values, transpose)
                    if not transpose:
                        lanes.store(projections, view, row, column, values)


@_inlined
def _homogeneous(matrices: np.ndarray, view: int, line: int, i: int, j: int, ks: Lanes) -> Lanes:
    offset = matrices[view, line, 0] * np.float32(i) + matrices[view, line, 1] * np.float32(j) + matrices[view, line, 3]
    return multiply_add(ks, matrices[view, line, 2], offset)


@_inlined
def _shadow(matrices: np.ndarray, view: int, i: int, j: int, ks: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Where voxels fall among a view's cells, and their squared magnification (0 behind the source)."""
    depth = _homogeneous(matrices, view, 2, i, j, ks)
    magnification = where(depth > 1e-3, 1 / depth, 0)
    row = multiply_add(_homogeneous(matrices, view, 1, i, j, ks), magnification, 1)
    column = multiply_add(_homogeneous(matrices, view, 0, i, j, ks), magnification, 1)
    return row, column, magnification * magnification


@_kernel(_CELLS, _STACK, _STACK, "i8", "i8", "b1")
def visit_voxels(
    cells: np.ndarray, matrices: np.ndarray, volume: np.ndarray, start: int, stop: int, transpose: bool
) -> None:
    """Adds a few views to volume[start:stop] by interpolation or, with `transpose`, that part to their cells."""
    plan, shape = _new_plan(cells), cells.shape
    for block_i in range(start, stop, BLOCK):
        for block_j in range(0, volume.shape[1], BLOCK):
            for i in range(block_i, min(block_i + BLOCK, stop)):
                for j in range(block_j, min(block_j + BLOCK, volume.shape[1])):
                    for k in range(0, volume.shape[2], WIDTH):
                        ks = lanes.counting_from(k)
                        for view in range(len(matrices)):
                            row, column, weight = _shadow(matrices, view, i, j, ks)
                            _plan_sample(plan, shape, view, row, column, weight)
                        values = _exchange(cells, plan, 0, len(matrices), lanes.load(volume, i, j, k), transpose)
                        if not transpose:
                            lanes.store(volume, i, j, k, values)
