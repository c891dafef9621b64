"""Runs the Numba kernels in pieces that fit the cache.

Each function adds to its output. Volumes are (channels, i, j, k) and projections (channels, views, rows, columns).
"""

import math
from functools import partial

import numpy as np
import torch

from cbctkit.projection.cpu_kernels import BLOCK, fill_cells, fold_cells, trace_rays, visit_voxels
from cbctkit.projection.tables import drivers, lined_up
from cbctkit.projection.threads import share

_CACHED_CELLS = 2**17
_VIEWS_AT_ONCE = 8
_LEAST_PIECE = 2**19  # samples; a smaller piece would not repay its call


def joseph(volumes: torch.Tensor, rays: np.ndarray, projections: torch.Tensor, *, transpose: bool) -> None:
    trace, arrays = _trace_back if transpose else _trace_forward, volumes.numpy()
    if not transpose:
        arrays, rays = _without_air(arrays, rays)
    for order, views in drivers(rays, projections.shape[2:]):
        for volume, stack in zip(arrays, projections.numpy(), strict=True):
            trace(volume.transpose(order), order[0], np.ascontiguousarray(rays[:, order]), views, stack)


def voxel_driven(volumes: torch.Tensor, matrices: np.ndarray, projections: torch.Tensor, *, transpose: bool) -> None:
    matrices, projections = lined_up(matrices, projections)
    for volume, stack in zip(volumes.numpy(), projections.numpy(), strict=True):
        (_gather_views if transpose else _splat_voxels)(volume, matrices, stack)


def _without_air(volumes: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The volumes less their outer slices of zeros, and the rays for what is left."""
    rays = rays.copy()
    for axis in range(3):
        slices = volumes.swapaxes(0, axis + 1)
        first = next((n for n in range(len(slices)) if slices[n].any()), 0)
        last = next((n for n in range(len(slices) - 1, first, -1) if slices[n].any()), first)
        volumes = slices[first : last + 1].swapaxes(0, axis + 1)
        rays[:, axis, 0] -= first
    return volumes, rays


def _trace_forward(volume: np.ndarray, axis: int, rays: np.ndarray, views: np.ndarray, stack: np.ndarray) -> None:
    def add_to_rows(cells: np.ndarray, first: int, start: int, stop: int) -> None:
        trace_rays(cells, first, axis, rays, views, stack, start, stop, False)

    buffer = _new_cells(volume[: _slab_slices(volume, views)])
    rows = _piece(stack.shape[1], len(views) * stack.shape[2] * len(buffer))
    for first in range(0, len(volume), len(buffer)):
        cells = _filled(buffer, volume[first : first + len(buffer)])
        share(partial(add_to_rows, cells, first), stack.shape[1], rows)


def _trace_back(volume: np.ndarray, axis: int, rays: np.ndarray, views: np.ndarray, stack: np.ndarray) -> None:
    def add_to_slab(first: int, last: int) -> None:
        cells = _new_cells(volume[first:last])
        trace_rays(cells, first, axis, rays, views, stack, 0, stack.shape[1], True)
        fold_cells(cells, volume[first:last])

    threads = torch.get_num_threads()
    slabs = threads * math.ceil(len(volume) / _slab_slices(volume, views) / threads)
    share(add_to_slab, len(volume), math.ceil(len(volume) / slabs))


def _gather_views(volume: np.ndarray, matrices: np.ndarray, stack: np.ndarray) -> None:
    def add_to_slices(cells: np.ndarray, views: slice, start: int, stop: int) -> None:
        visit_voxels(cells, matrices[views], volume, start, stop, False)

    buffer = _new_cells(stack[:_VIEWS_AT_ONCE])
    slices = _piece(len(volume), volume[0].size * len(buffer))
    for first in range(0, len(stack), _VIEWS_AT_ONCE):
        views = slice(first, first + _VIEWS_AT_ONCE)
        share(partial(add_to_slices, _filled(buffer, stack[views]), views), len(volume), slices)


def _splat_voxels(volume: np.ndarray, matrices: np.ndarray, stack: np.ndarray) -> None:
    def add_to_views(first: int, last: int) -> None:
        cells = _new_cells(stack[first:last])
        visit_voxels(cells, matrices[first:last], volume, 0, len(volume), True)
        fold_cells(cells, stack[first:last])

    share(add_to_views, len(stack), _VIEWS_AT_ONCE)


def _slab_slices(volume: np.ndarray, views: np.ndarray) -> int:
    """Thick slabs save setting up rays, which matters with many views. Thin ones stay in the cache."""
    return min(max(_CACHED_CELLS // volume[0].size, 3 * len(views) // 2, 6), 48)


def _new_cells(images: np.ndarray) -> np.ndarray:
    return np.zeros((len(images), images.shape[1] + 2, images.shape[2] + 2, 4), np.float32)


def _filled(buffer: np.ndarray, images: np.ndarray) -> np.ndarray:
    cells = buffer[: len(images)]
    share(partial(fill_cells, images, cells), cells.shape[1], math.ceil(cells.shape[1] / torch.get_num_threads()))
    return cells


def _piece(lines: int, samples_per_line: int) -> int:
    """How many lines a thread takes at a time: whole blocks, and no more than its fair part."""
    wanted = min(_LEAST_PIECE / samples_per_line, lines / torch.get_num_threads())
    return BLOCK * math.ceil(wanted / BLOCK)
