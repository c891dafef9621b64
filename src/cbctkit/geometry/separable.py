"""Blurring and interpolation one axis at a time, as products with banded matrices."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

_BLOCK = 32  # new samples for each product on the CPU; the zeros far from the band are skipped
_LEAST_CUT_LENGTH = 100


class AxisMap(NamedTuple):
    """Blurs `old` samples by `sigma`, then interpolates `new` ones at `first`, `first + step` and so on.

    All are counted in old samples, which keep their end values. `averaging` is the normalised transpose of that.
    """

    old: int
    new: int
    first: float = 0.0
    step: float = 1.0
    sigma: float = 0.0
    averaging: bool = False

    @classmethod
    def dividing(cls, old: int, new: int, *, averaging: bool = False) -> "AxisMap":
        """Between two divisions of one length."""
        return cls(old, new, (old / new - 1) / 2, old / new, averaging=averaging)

    @property
    def positions(self) -> np.ndarray:
        return self.first + self.step * np.arange(self.new)

    @property
    def growth(self) -> float:
        return self.old / self.new if self.averaging else self.new / self.old

    @property
    def blurs(self) -> bool:
        return self.sigma > 0.1

    def matrix(self) -> np.ndarray:
        index = np.arange(self.old)
        matrix = np.maximum(1 - np.abs(self.positions.clip(0, self.old - 1).round(9)[:, None] - index), 0)
        if self.blurs:
            distance = np.abs(index[:, None] - index) / self.sigma
            blur = np.exp(-0.5 * distance.clip(max=4) ** 2) * (distance < 4)
            matrix = matrix @ (blur / blur.sum(axis=1, keepdims=True))
        return (matrix / matrix.sum(axis=0)).T if self.averaging else matrix


def along_axes(maps: Sequence[AxisMap | None], data: torch.Tensor) -> torch.Tensor:
    """Applies one map to each of the last three axes; `None` leaves an axis as it is."""
    chosen = [(axis, each) for axis, each in zip((-3, -2, -1), maps, strict=True) if each is not None]
    with torch.autocast(data.device.type, enabled=False):
        for axis, each in sorted(chosen, key=lambda entry: entry[1].growth):
            data = _multiplied(_blocks(each, data.device, data.dtype), data, data.ndim + axis)
    return data


@lru_cache(maxsize=512)
def _blocks(axis_map: AxisMap, device: torch.device, dtype: torch.dtype) -> list[tuple[slice, torch.Tensor]]:
    """The matrix in blocks of rows, each with the columns that it needs."""
    matrix, blocks = axis_map.matrix(), []
    size = _BLOCK if device.type == "cpu" and matrix.shape[1] >= _LEAST_CUT_LENGTH else len(matrix)
    for rows in np.split(matrix, range(size, len(matrix), size)):
        used = np.flatnonzero(rows.any(axis=0))
        columns = slice(used[0], used[-1] + 1)
        with torch.inference_mode(False):
            blocks.append((columns, torch.tensor(rows[:, columns], dtype=dtype).to(device, non_blocking=True)))
    return blocks


def _multiplied(blocks: list[tuple[slice, torch.Tensor]], data: torch.Tensor, axis: int) -> torch.Tensor:
    before, after = data.shape[:axis], data.shape[axis + 1 :]
    lines = data.reshape(math.prod(before), data.shape[axis], math.prod(after))
    result, first = data.new_empty(len(lines), sum(len(rows) for _, rows in blocks), lines.shape[2]), 0
    for columns, rows in blocks:
        source, target = lines[:, columns], result[:, first : first + len(rows)]
        if after:
            target.baddbmm_(rows.expand(len(lines), -1, -1), source, beta=0)
        else:
            target[..., 0].addmm_(source[..., 0], rows.T, beta=0)
        first += len(rows)
    return result.reshape(*before, first, *after)
