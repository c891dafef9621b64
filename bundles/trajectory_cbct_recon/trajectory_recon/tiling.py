"""Cuts a volume into overlapping tiles that fit in memory."""

import itertools
import math

import numpy as np

from trajectory_recon.refiner import REACH, STRIDE
from trajectory_recon.stages import Region


def tiles(shape: tuple[int, ...], most_voxels: int) -> list[tuple[Region, Region, Region]]:
    """For each tile: the region to read, the part of the tile to keep, and where that part lies in the volume."""
    counts = np.ones(3, int)
    while True:
        cores = np.ceil(np.divide(shape, counts * STRIDE)).astype(int) * STRIDE
        read = np.minimum(cores + REACH * np.minimum(counts - 1, 2), shape)
        if math.prod(read.tolist()) <= most_voxels or cores.max() <= REACH:
            break
        counts[cores.argmax()] += 1
    per_axis = [
        [_stretch(first, min(first + core, length)) for first in range(0, length, core)]
        for core, length in zip(cores.tolist(), shape, strict=True)
    ]
    return [tuple(zip(*stretches, strict=True)) for stretches in itertools.product(*per_axis)]  # type: ignore[misc]


def _stretch(first: int, last: int) -> tuple[slice, slice, slice]:
    margin = min(first, REACH)
    return slice(first - margin, last + REACH), slice(margin, margin + last - first), slice(first, last)
