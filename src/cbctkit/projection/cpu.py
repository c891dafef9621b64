"""Runs the Numba kernels in pieces that fit the cache, on as many threads as PyTorch uses.

The kernels release the GIL, so plain threads do; unlike Numba's own pools they survive a forked data loader.
Each function adds to its output. Volumes are (channels, i, j, k) and projections (channels, views, rows, columns).
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch

from cbctkit.projection.cpu_kernels import BLOCK, fill_cells, fold_cells, trace_rays, visit_voxels
from cbctkit.projection.tables import drivers, lined_up

_SLAB_SLICES = 24
_VIEWS_AT_ONCE = 8
Share = Callable[[Callable[[int, int], None], int, int], None]


def joseph(volumes: torch.Tensor, rays: np.ndarray, projections: torch.Tensor, *, transpose: bool) -> None:
    with _threads() as share:
        for order, views in drivers(rays, projections.shape[2:]):
            for volume, stack in zip(volumes.numpy(), projections.numpy(), strict=True):
                trace = _trace_back if transpose else _trace_forward
                trace(share, volume.transpose(order), order[0], np.ascontiguousarray(rays[:, order]), views, stack)


def voxel_driven(volumes: torch.Tensor, matrices: np.ndarray, projections: torch.Tensor, *, transpose: bool) -> None:
    matrices, projections = lined_up(matrices, projections)
    with _threads() as share:
        for volume, stack in zip(volumes.numpy(), projections.numpy(), strict=True):
            (_gather_views if transpose else _splat_voxels)(share, volume, matrices, stack)


def _trace_forward(
    share: Share, volume: np.ndarray, axis: int, rays: np.ndarray, views: np.ndarray, stack: np.ndarray
) -> None:
    buffer = _new_cells(volume[:_SLAB_SLICES])

    def add_slab(first: int) -> None:
        cells = _filled(share, buffer, volume[first : first + _SLAB_SLICES])
        share(lambda *rows: trace_rays(cells, first, axis, rays, views, stack, *rows, False), stack.shape[1], BLOCK)

    for first in range(0, len(volume), _SLAB_SLICES):
        add_slab(first)


def _trace_back(
    share: Share, volume: np.ndarray, axis: int, rays: np.ndarray, views: np.ndarray, stack: np.ndarray
) -> None:
    def add_to_slab(first: int, last: int) -> None:
        cells = _new_cells(volume[first:last])
        trace_rays(cells, first, axis, rays, views, stack, 0, stack.shape[1], True)
        fold_cells(cells, volume[first:last])

    share(add_to_slab, len(volume), min(_SLAB_SLICES, math.ceil(len(volume) / torch.get_num_threads())))


def _gather_views(share: Share, volume: np.ndarray, matrices: np.ndarray, stack: np.ndarray) -> None:
    buffer = _new_cells(stack[:_VIEWS_AT_ONCE])

    def add_views(views: slice) -> None:
        cells = _filled(share, buffer, stack[views])
        share(lambda *part: visit_voxels(cells, matrices[views], volume, *part, False), len(volume), BLOCK)

    for first in range(0, len(stack), _VIEWS_AT_ONCE):
        add_views(slice(first, first + _VIEWS_AT_ONCE))


def _splat_voxels(share: Share, volume: np.ndarray, matrices: np.ndarray, stack: np.ndarray) -> None:
    def add_to_views(first: int, last: int) -> None:
        cells = _new_cells(stack[first:last])
        visit_voxels(cells, matrices[first:last], volume, 0, len(volume), True)
        fold_cells(cells, stack[first:last])

    share(add_to_views, len(stack), _VIEWS_AT_ONCE)


def _new_cells(images: np.ndarray) -> np.ndarray:
    return np.zeros((len(images), images.shape[1] + 2, images.shape[2] + 2, 4), np.float32)


def _filled(share: Share, buffer: np.ndarray, images: np.ndarray) -> np.ndarray:
    cells = buffer[: len(images)]
    share(lambda *rows: fill_cells(images, cells, *rows), cells.shape[1], 32)
    return cells


@contextmanager
def _threads() -> Iterator[Share]:
    """Gives `share(work, count, size)`, which runs `work(start, stop)` over `count` items in pieces of `size`."""
    count = torch.get_num_threads()
    with ThreadPoolExecutor(count) as pool:
        run = pool.map if count > 1 else map

        def share(work: Callable[[int, int], None], count: int, size: int) -> None:
            starts = range(0, count, size)
            list(run(work, starts, [*starts[1:], count]))

        yield share
