"""Triton kernels, with the interface of `cpu`.

Interpolated arrays get a zero border in place of masks, have their channels last, and are laid out so that neighbouring
threads read neighbouring addresses. A position in such an array is a share: 0 and 1 are in the middle of the borders.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from cbctkit.projection.tables import drivers, lined_up

_TILE_ELEMENTS = 1024  # samples × channels in one program
_LAUNCH = {"num_warps": 4, "enable_fp_fusion": True}
_SHARED = 4  # views, or slices of voxels, in one program
_MOST_CHANNELS = 16
_VIEWS_AT_ONCE = 64
_ROUNDER = tl.constexpr(2.0**23)  # a sum with this is a whole number, which is also its low bits
_ROUNDER_BITS = tl.constexpr(0x4B000000)
_SIZES = ("views", "slices", "height", "width", "rows", "columns")  # Triton would compile anew for multiples of 16


@triton.jit
def _share(position: tl.tensor, count: tl.tensor) -> tl.tensor:
    return (position + 1.5) / (count + 2.0)


@triton.jit
def _located(share: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The index before a position, plus `_ROUNDER_BITS`, and its weight. A conversion to integer would be slower."""
    position = tl.clamp(share, 0.0, 1.0) * (count + 2.0)
    rounded = position + _ROUNDER
    return rounded.to(tl.int32, bitcast=True), (rounded - (_ROUNDER - 0.5) - position)[:, None]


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
    """Samples (points, channels) of a bordered image at shares of it or, with SPREAD, adds `values` there."""
    row, up = _located(down, rows)
    column, left = _located(across, columns)
    offsets = row * (columns + 4) + column - _ROUNDER_BITS * (columns + 5)  # the overflows cancel
    upper = image + (offsets * CHANNELS)[:, None] + tl.arange(0, CHANNELS)[None, :]
    lower = upper + (columns + 4) * CHANNELS
    if SPREAD:
        live = values != 0
        tl.atomic_add(upper, values * up * left, mask=live, sem="relaxed")
        tl.atomic_add(upper + CHANNELS, values * up * (1 - left), mask=live, sem="relaxed")
        tl.atomic_add(lower, values * (1 - up) * left, mask=live, sem="relaxed")
        tl.atomic_add(lower + CHANNELS, values * (1 - up) * (1 - left), mask=live, sem="relaxed")
    else:
        a, b, c, d = tl.load(upper), tl.load(upper + CHANNELS), tl.load(lower), tl.load(lower + CHANNELS)
        bottom = d + left * (c - d)
        values = bottom + up * (b + left * (a - b) - bottom)
    return values


@triton.jit
def _ray(entries: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.fma(tl.load(entries), column, tl.fma(tl.load(entries + 1), row, tl.load(entries + 2)))


@triton.jit
def _crossing(at_zero: tl.tensor, slope: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The slices between which a share goes from 0 to 1."""
    inverse = 1 / tl.where(tl.abs(slope) > 1e-12, slope, 1e-12)
    near, far = -at_zero * inverse, (1 - at_zero) * inverse
    return tl.minimum(near, far), tl.maximum(near, far)


@triton.jit(do_not_specialize=_SIZES)
def trace_rays(
    volume: tl.tensor,
    rays: tl.tensor,
    view_numbers: tl.tensor,
    projections: tl.tensor,
    views: tl.tensor,
    slices: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    lead_down: tl.tensor,
    lead_across: tl.tensor,
    HOLDS_SOURCE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SHARED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Joseph's method for the rays that are steepest along the volume's first axis.

    A program takes ROWS × 32 pixels of SHARED successive views, which read much the same voxels.
    """
    groups, tiles_across = tl.cdiv(views, SHARED), tl.cdiv(columns, 32)
    tile, point = tl.program_id(0) // groups, tl.arange(0, SHARED * ROWS * 32)
    entry = tl.program_id(0) % groups * SHARED + point // 32 % SHARED
    view = tl.load(view_numbers + tl.minimum(entry, views - 1))
    row = tile // tiles_across * ROWS + point // (32 * SHARED)
    column = tile % tiles_across * 32 + point % 32
    table, v, u = rays + view * 21, row.to(tl.float32), column.to(tl.float32)

    along, down, across = _ray(table + 1, v, u), _ray(table + 8, v, u), _ray(table + 15, v, u)
    steep = tl.abs(along)
    driven = (entry < views) & (row < rows) & (column < columns)
    driven &= (steep - tl.abs(down) > lead_down) & (steep - tl.abs(across) > lead_across)
    inverse = 1 / tl.where(driven, along, 1.0)
    down, across, source = down * inverse, across * inverse, tl.load(table)
    top = tl.where(driven, _share(tl.load(table + 7) - source * down, height), 0.0)
    left = tl.where(driven, _share(tl.load(table + 14) - source * across, width), 0.0)
    down, across = tl.where(driven, down / (height + 2.0), 0.0), tl.where(driven, across / (width + 2.0), 0.0)
    enter_rows, leave_rows = _crossing(top, down)
    enter_columns, leave_columns = _crossing(left, across)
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
    total = tl.zeros((SHARED * ROWS * 32, CHANNELS), tl.float32)
    plane_size = (height + 4) * (width + 4) * CHANNELS
    image = volume + first.to(tl.int64) * plane_size
    for k in range(first, last + 1):
        values = measured * step_mm
        if TRANSPOSE:  # additions to the border would queue
            values = tl.where(((k >= enter) & (k <= leave))[:, None], values, 0.0)
        values = _bilinear(image, top + down * k, left + across * k, height, width, values, CHANNELS, TRANSPOSE)
        total += tl.where(((k - source) * along >= 0)[:, None], values, 0.0) if HOLDS_SOURCE else values
        image += plane_size
    if not TRANSPOSE:
        tl.store(pixels, measured + total * step_mm, mask=driven[:, None])


@triton.jit
def _homogeneous(line: tl.tensor, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The index that varies within a thread comes last, so the rest is computed once."""
    return tl.fma(tl.load(line + 1), j, tl.fma(tl.load(line), i, tl.fma(tl.load(line + 2), k, tl.load(line + 3))))


@triton.jit(do_not_specialize=_SIZES)
def visit_voxels(
    volume: tl.tensor,
    matrices: tl.tensor,
    projections: tl.tensor,
    views: tl.tensor,
    slices: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    PASSES_SOURCE: tl.constexpr,
    SPREAD: tl.constexpr,
    CHANNELS: tl.constexpr,
    SHARED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """SHARED × ROWS × 32 voxels gather from all the views given or, with SPREAD, add themselves to them."""
    tiles_k, tiles_j = tl.cdiv(width, 32), tl.cdiv(height, ROWS)
    tile, point = tl.program_id(0), tl.arange(0, SHARED * ROWS * 32)
    i = tile // (tiles_k * tiles_j) * SHARED + point // 32 % SHARED
    j = tile // tiles_k % tiles_j * ROWS + point // (32 * SHARED)
    k = tile % tiles_k * 32 + point % 32
    inside = ((i < slices) & (j < height) & (k < width))[:, None]
    voxels = (
        volume + (((i.to(tl.int64) * height + j) * width + k) * CHANNELS)[:, None] + tl.arange(0, CHANNELS)[None, :]
    )
    values = tl.load(voxels, mask=inside, other=0.0)
    x, y, z = i.to(tl.float32), j.to(tl.float32), k.to(tl.float32)
    for _ in range(views):
        depth = _homogeneous(matrices + 8, x, y, z)
        magnification = tl.rsqrt(depth * depth)  # quicker than a division
        if PASSES_SOURCE:
            magnification = tl.where(depth > 1e-3, magnification, 0.0)
        down = _homogeneous(matrices + 4, x, y, z) * magnification
        across = _homogeneous(matrices, x, y, z) * magnification
        weight = (magnification * magnification)[:, None]
        samples = _bilinear(projections, down, across, rows, columns, values * weight, CHANNELS, SPREAD)
        if not SPREAD:
            values += samples * weight
        matrices += 12
        projections += (rows + 4) * (columns + 4) * CHANNELS
    if not SPREAD:
        tl.store(voxels, values, mask=inside)


class _Pass(NamedTuple):
    """One launch of `trace_rays`: the order of the volume's axes, the ray table in that order, and the views."""

    axes: tuple[int, int, int]
    rays: torch.Tensor
    views: torch.Tensor


def joseph(volumes: torch.Tensor, rays: np.ndarray, projections: torch.Tensor, *, transpose: bool) -> None:
    rows, columns = projections.shape[2:]
    sources = rays[:, :, 0]
    holds_source = not transpose and bool(((sources > -2) & (sources < np.add(volumes.shape[1:], 1))).all(axis=1).any())
    for group, channels, shared, tile_rows in _channel_groups(len(volumes)):
        stack = projections[group].movedim(0, -1).contiguous()
        for (axis, down, across), table, views in _passes(rays.tobytes(), rows, columns, volumes.device):
            volume = volumes[group].permute(axis + 1, down + 1, across + 1, 0)
            bordered = _bordered(volume)
            leads = [-1e-30 if axis < other else 0.0 for other in (down, across)]  # the earlier axis wins a tie
            trace_rays[(_tiles((len(views), rows, columns), shared, tile_rows),)](
                bordered, table, views, stack, len(views), *volume.shape[:3], rows, columns,
                *leads, holds_source, transpose, channels, shared, tile_rows, **_LAUNCH,
            )  # fmt: skip
            if transpose:
                volume.copy_(bordered[:, 2:-2, 2:-2])
        if not transpose and channels > 1:
            projections[group] = stack.movedim(-1, 0)


@lru_cache(maxsize=256)
def _passes(ray_table: bytes, rows: int, columns: int, device: torch.device) -> list[_Pass]:
    """Kept, because a solver asks for the same few again and again, and each copy to the GPU waits for it."""
    rays, passes = np.frombuffer(ray_table, np.float32).reshape(-1, 3, 7), []
    for (axis, down, across), views in drivers(rays, (rows, columns)):
        column_steps = np.abs(rays[views, :, 1]).sum(axis=0)
        axes = (axis, across, down) if column_steps[down] > column_steps[across] else (axis, down, across)
        passes.append(_Pass(axes, _sent(rays[:, axes], device), _sent(views, device)))
    return passes


def voxel_driven(volumes: torch.Tensor, matrices: np.ndarray, projections: torch.Tensor, *, transpose: bool) -> None:
    matrices, projections = lined_up(matrices, projections)
    rows, columns = projections.shape[2:]
    least_depths = matrices[:, 2, 3] + np.minimum(matrices[:, 2, :3], 0) @ volumes.shape[1:]
    passes_source = bool(least_depths.min() <= 1e-3)
    to_shares = np.array([[1, 0, 1.5], [0, 1, 1.5], [0, 0, 1]]) / [[columns + 2], [rows + 2], [1]]
    table = _sent((to_shares @ matrices).astype(np.float32), volumes.device)
    for group, channels, shared, tile_rows in _channel_groups(len(volumes)):
        volume = volumes[group].movedim(0, -1).contiguous()
        for first in range(0, len(table), _VIEWS_AT_ONCE):
            stack = projections[group, first : first + _VIEWS_AT_ONCE].movedim(0, -1)
            bordered = _bordered(stack)
            visit_voxels[(_tiles(volume.shape[:3], shared, tile_rows),)](
                volume, table[first:], bordered, len(stack), *volume.shape[:3], rows, columns,
                passes_source, not transpose, channels, shared, tile_rows, **_LAUNCH,
            )  # fmt: skip
            if not transpose:
                stack.copy_(bordered[:, 2:-2, 2:-2])
        if transpose and channels > 1:
            volumes[group] = volume.movedim(-1, 0)


def _sent(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


def _bordered(images: torch.Tensor) -> torch.Tensor:
    """(images, rows, columns, channels), contiguous, with a zero border two wide."""
    count, rows, columns, channels = images.shape
    bordered = images.new_zeros((count, rows + 4, columns + 4, channels))
    bordered[:, 2:-2, 2:-2] = images
    return bordered


def _tiles(shape: tuple[int, ...], shared: int, rows: int) -> int:
    return -(-shape[0] // shared) * -(-shape[1] // rows) * -(-shape[2] // 32)


def _channel_groups(count: int) -> list[tuple[slice, int, int, int]]:
    """Cuts channels into powers of two: each group's slice and size, and the first two sides of its tiles."""
    groups, first = [], 0
    while first < count:
        size = min(1 << ((count - first).bit_length() - 1), _MOST_CHANNELS)
        lines = _TILE_ELEMENTS // 32 // size
        shared = min(_SHARED, lines)
        groups.append((slice(first, first + size), size, shared, lines // shared))
        first += size
    return groups
