"""Triton kernels, with the interface of `cpu`.

Interpolated arrays get a zero border in place of masks (one element before, two after), have their channels last,
and are laid out so that neighbouring threads read neighbouring addresses.
"""

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from cbctkit.projection.tables import drivers, lined_up

_TILE_ELEMENTS = 1024  # samples × channels in one program
_MOST_CHANNELS = 16
_VIEWS_AT_ONCE = 64


@triton.jit
def _bilinear(
    image: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    CHANNELS: tl.constexpr,
    SPREAD: tl.constexpr,
) -> tl.tensor:
    """Samples (points, channels) of a bordered image at positions in it or, with SPREAD, adds `values` there."""
    down = tl.minimum(tl.maximum(down, 0.0), rows + 1.0)
    across = tl.minimum(tl.maximum(across, 0.0), columns + 1.0)
    row, column = down.to(tl.int32), across.to(tl.int32)
    down, across = (down - row)[:, None], (across - column)[:, None]
    upper = image + ((row * (columns + 3) + column) * CHANNELS)[:, None] + tl.arange(0, CHANNELS)[None, :]
    lower = upper + (columns + 3) * CHANNELS
    if SPREAD:
        live = values != 0
        tl.atomic_add(upper, values * (1 - down) * (1 - across), mask=live, sem="relaxed")
        tl.atomic_add(upper + CHANNELS, values * (1 - down) * across, mask=live, sem="relaxed")
        tl.atomic_add(lower, values * down * (1 - across), mask=live, sem="relaxed")
        tl.atomic_add(lower + CHANNELS, values * down * across, mask=live, sem="relaxed")
    else:
        a, b, c, d = tl.load(upper), tl.load(upper + CHANNELS), tl.load(lower), tl.load(lower + CHANNELS)
        top = a + across * (b - a)
        values = top + down * (c + across * (d - c) - top)
    return values


@triton.jit
def _ray(entries: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.fma(tl.load(entries), column, tl.fma(tl.load(entries + 1), row, tl.load(entries + 2)))


@triton.jit
def _crossing(at_zero: tl.tensor, slope: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    inverse = 1 / tl.where(tl.abs(slope) > 1e-9, slope, 1e-9)
    near, far = -at_zero * inverse, (count + 1 - at_zero) * inverse
    return tl.minimum(near, far), tl.maximum(near, far)


@triton.jit
def trace_rays(
    volume: tl.tensor,
    rays: tl.tensor,
    view_numbers: tl.tensor,
    projections: tl.tensor,
    slices: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    plane_size: tl.tensor,
    WINS_DOWN: tl.constexpr,
    WINS_ACROSS: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Joseph's method in a tile of 32-pixel lines, for the rays that are steepest along the volume's first axis."""
    tiles_across, tiles_down = tl.cdiv(columns, 32), tl.cdiv(rows, TILE // 32)
    tile = tl.program_id(0)
    view = tl.load(view_numbers + tile // (tiles_across * tiles_down))
    row = tile // tiles_across % tiles_down * (TILE // 32) + tl.arange(0, TILE) // 32
    column = tile % tiles_across * 32 + tl.arange(0, TILE) % 32
    table, v, u = rays + view * 21, row.to(tl.float32), column.to(tl.float32)

    along, down, across = _ray(table + 1, v, u), _ray(table + 8, v, u), _ray(table + 15, v, u)
    steep = tl.abs(along)
    driven = (row < rows) & (column < columns)
    driven &= (steep >= tl.abs(down)) if WINS_DOWN else (steep > tl.abs(down))
    driven &= (steep >= tl.abs(across)) if WINS_ACROSS else (steep > tl.abs(across))
    inverse = 1 / tl.where(driven, along, 1.0)
    down, across, source = down * inverse, across * inverse, tl.load(table)
    top, left = tl.load(table + 7) + 1 - source * down, tl.load(table + 14) + 1 - source * across
    enter_rows, leave_rows = _crossing(top, down, height)
    enter_columns, leave_columns = _crossing(left, across, width)
    enter = tl.maximum(tl.maximum(enter_rows, enter_columns), tl.where(along > 0, tl.maximum(source, 0.0), 0.0))
    leave = tl.minimum(tl.minimum(leave_rows, leave_columns), tl.where(along > 0, slices - 1.0, source))
    leave = tl.minimum(leave, slices - 1.0)
    driven &= leave >= enter
    first = tl.min(tl.where(driven, enter, slices + 0.0), axis=0).to(tl.int32)
    last = tl.max(tl.where(driven, leave, -1.0), axis=0).to(tl.int32)

    x, y, z = _ray(table + 4, v, u), _ray(table + 11, v, u), _ray(table + 18, v, u)
    step_mm = (tl.sqrt(x * x + y * y + z * z) * tl.abs(inverse))[:, None]
    pixels = (
        projections + (((view * rows + row) * columns + column) * CHANNELS)[:, None] + tl.arange(0, CHANNELS)[None, :]
    )
    measured = tl.load(pixels, mask=driven[:, None], other=0.0)
    total = tl.zeros((TILE, CHANNELS), tl.float32)
    image = volume + first.to(tl.int64) * plane_size
    for k in range(first, last + 1):
        ahead = ((k - source) * along >= 0)[:, None]
        values = tl.where(ahead, measured * step_mm, 0.0)
        values = _bilinear(image, top + down * k, left + across * k, height, width, values, CHANNELS, TRANSPOSE)
        total += tl.where(ahead, values, 0.0)
        image += plane_size
    if not TRANSPOSE:
        tl.store(pixels, measured + total * step_mm, mask=driven[:, None])


@triton.jit
def _homogeneous(line: tl.tensor, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.load(line) * i + tl.load(line + 1) * j + tl.load(line + 2) * k + tl.load(line + 3)


@triton.jit
def visit_voxels(
    volume: tl.tensor,
    matrices: tl.tensor,
    projections: tl.tensor,
    views: tl.tensor,
    size_i: tl.tensor,
    size_j: tl.tensor,
    size_k: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    plane_size: tl.tensor,
    SPREAD: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile of 32-voxel lines gathers from all the views given or, with SPREAD, adds itself to them."""
    tiles_k, tiles_j = tl.cdiv(size_k, 32), tl.cdiv(size_j, TILE // 32)
    tile = tl.program_id(0)
    i = tile // (tiles_k * tiles_j)
    j = tile // tiles_k % tiles_j * (TILE // 32) + tl.arange(0, TILE) // 32
    k = tile % tiles_k * 32 + tl.arange(0, TILE) % 32
    inside = ((j < size_j) & (k < size_k))[:, None]
    voxels = (
        volume + (((i.to(tl.int64) * size_j + j) * size_k + k) * CHANNELS)[:, None] + tl.arange(0, CHANNELS)[None, :]
    )
    values = tl.load(voxels, mask=inside, other=0.0)
    x, y, z = i.to(tl.float32), j.to(tl.float32), k.to(tl.float32)
    for _ in range(views):
        depth = _homogeneous(matrices + 8, x, y, z)
        magnification = tl.where(depth > 1e-3, 1 / tl.maximum(depth, 1e-3), 0.0)
        row = _homogeneous(matrices + 4, x, y, z) * magnification + 1
        column = _homogeneous(matrices, x, y, z) * magnification + 1
        weight = (magnification * magnification)[:, None]
        samples = _bilinear(projections, row, column, rows, columns, values * weight, CHANNELS, SPREAD)
        if not SPREAD:
            values += samples * weight
        matrices += 12
        projections += plane_size
    if not SPREAD:
        tl.store(voxels, values, mask=inside)


def joseph(volumes: torch.Tensor, rays: np.ndarray, projections: torch.Tensor, *, transpose: bool) -> None:
    rows, columns = projections.shape[2:]
    for group, channels, tile in _channel_groups(len(volumes)):
        stack = projections[group].movedim(0, -1).contiguous()
        for (axis, down, across), views in drivers(rays, (rows, columns)):
            column_steps = np.abs(rays[views, :, 1]).sum(axis=0)
            if column_steps[down] > column_steps[across]:
                down, across = across, down
            volume = volumes[group].permute(axis + 1, down + 1, across + 1, 0)
            bordered = _bordered(volume)
            tables = (torch.from_numpy(np.ascontiguousarray(part)) for part in (rays[:, [axis, down, across]], views))
            trace_rays[(len(views) * triton.cdiv(rows, tile // 32) * triton.cdiv(columns, 32),)](
                bordered, *(table.to(volumes.device) for table in tables), stack, *volume.shape[:3], rows, columns,
                bordered[0].numel(), axis < down, axis < across, transpose, channels, tile,
            )  # fmt: skip
            if transpose:
                volume.copy_(bordered[:, 1:-2, 1:-2])
        if not transpose and channels > 1:
            projections[group] = stack.movedim(-1, 0)


def voxel_driven(volumes: torch.Tensor, matrices: np.ndarray, projections: torch.Tensor, *, transpose: bool) -> None:
    size_i, size_j, size_k = volumes.shape[1:]
    matrices, projections = lined_up(matrices, projections)
    table = torch.from_numpy(matrices).to(volumes.device)
    for group, channels, tile in _channel_groups(len(volumes)):
        volume = volumes[group].movedim(0, -1).contiguous()
        for first in range(0, len(table), _VIEWS_AT_ONCE):
            stack = projections[group, first : first + _VIEWS_AT_ONCE].movedim(0, -1)
            bordered = _bordered(stack)
            visit_voxels[(size_i * triton.cdiv(size_j, tile // 32) * triton.cdiv(size_k, 32),)](
                volume, table[first:], bordered, len(stack), size_i, size_j, size_k, *stack.shape[1:3],
                bordered[0].numel(), not transpose, channels, tile,
            )  # fmt: skip
            if not transpose:
                stack.copy_(bordered[:, 1:-2, 1:-2])
        if transpose and channels > 1:
            volumes[group] = volume.movedim(-1, 0)


def _bordered(images: torch.Tensor) -> torch.Tensor:
    """(images, rows, columns, channels), contiguous, with the zero border."""
    return F.pad(images, (0, 0, 1, 2, 1, 2)).contiguous()


def _channel_groups(count: int) -> list[tuple[slice, int, int]]:
    """Cuts channels into powers of two: each group's slice and size, and the samples in one of its tiles."""
    groups, first = [], 0
    while first < count:
        size = min(1 << ((count - first).bit_length() - 1), _MOST_CHANNELS)
        groups.append((slice(first, first + size), size, _TILE_ELEMENTS // max(size, 2)))
        first += size
    return groups
