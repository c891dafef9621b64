"""Carrying a region, drawn as polygons on parallel planes, through an alignment onto the slices of another grid."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from contourpy import contour_generator

from cbctkit.geometry import Alignment, Grid, transform_points
from cbctkit.geometry.sampling import sample_at
from cbctkit.io.limits import require_shape

_SUBPIXELS = 5


@dataclass(frozen=True, eq=False)
class Region:
    """`coverage` (columns, rows, planes) is the share of each pixel inside the polygons, by the even-odd rule.

    `world_to_plane` maps RAS points to (column, row, depth in mm); `depths` are those of the planes.
    """

    coverage: torch.Tensor
    world_to_plane: np.ndarray
    depths: np.ndarray

    @classmethod
    def from_polygons(
        cls, polygons: list[np.ndarray], world_to_plane: np.ndarray, slice_depths: np.ndarray
    ) -> "Region":
        """`polygons` are (points, 3) in RAS mm. An image slice on which none lies is empty."""
        local = [polygon @ world_to_plane[:3, :3].T + world_to_plane[:3, 3] for polygon in polygons]
        points = np.concatenate(local)
        corner = np.floor(points[:, :2].min(axis=0)) - 2
        shape = (np.ceil(points[:, :2].max(axis=0)) + 3 - corner).astype(int)
        drawn = np.array([polygon[:, 2].mean() for polygon in local])
        depths = _plane_depths(drawn, slice_depths)
        require_shape((*shape * _SUBPIXELS, 1), "a contour")
        require_shape((*shape, len(depths)), "a structure")
        planes = np.abs(drawn[:, None] - depths).argmin(axis=1)
        coverage = np.zeros((*shape, len(depths)), np.float32)
        for plane in np.unique(planes):
            coverage[..., plane] = _filled([local[n][:, :2] - corner for n in np.flatnonzero(planes == plane)], shape)
        world_to_plane = world_to_plane.copy()
        world_to_plane[:2, 3] -= corner
        return cls(torch.from_numpy(coverage), world_to_plane, depths)

    def at(self, points: torch.Tensor) -> np.ndarray:
        """Coverage at RAS points (..., 3)."""
        index = transform_points(self.world_to_plane, points)
        index[..., 2] = torch.from_numpy(np.interp(index[..., 2].numpy(), self.depths, np.arange(len(self.depths))))
        return sample_at(self.coverage[None], Grid(self.coverage.shape, np.eye(4)), index)[0].numpy()


def _plane_depths(drawn: np.ndarray, slice_depths: np.ndarray) -> np.ndarray:
    """The drawn planes and the empty slices between and beside them; contours may run past the slices present."""
    step = float(np.median(np.diff(slice_depths))) if len(slice_depths) > 1 else 1.0
    require_shape([np.ptp(np.append(drawn, slice_depths)) / step + 1], "a structure")
    below = np.arange(slice_depths[0] - step, drawn.min() - 2 * step, -step)
    above = np.arange(slice_depths[-1] + step, drawn.max() + 2 * step, step)
    slices = np.concatenate([below, slice_depths, above])
    drawn = np.sort(drawn)[np.diff(np.sort(drawn), prepend=-np.inf) > 0.05 * step]
    empty = slices[np.abs(slices[:, None] - drawn).min(axis=1) > 0.6 * min([step, *np.diff(slice_depths)])]
    first, last = empty[empty < drawn[0]].max(), empty[empty > drawn[-1]].min()
    return np.sort(np.concatenate([drawn, empty[(empty >= first) & (empty <= last)]]))


def _filled(polygons: list[np.ndarray], shape: np.ndarray) -> np.ndarray:
    """Scan-line fill on a finer lattice: each crossing of an edge flips all that follows on its line."""
    starts = (np.concatenate(polygons) + 0.5) * _SUBPIXELS - 0.5
    ends = (np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons]) + 0.5) * _SUBPIXELS - 0.5
    first = np.ceil(np.minimum(starts[:, 1], ends[:, 1])).astype(int)
    counts = np.ceil(np.maximum(starts[:, 1], ends[:, 1])).astype(int) - first
    edge = np.repeat(np.arange(len(starts)), counts)
    lines = first[edge] + np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]
    start, run = starts[edge], (ends - starts)[edge]
    crossings = np.ceil(start[:, 0] + (lines - start[:, 1]) * run[:, 0] / run[:, 1]).astype(int)
    flips = np.zeros(shape * _SUBPIXELS, np.uint8)
    np.bitwise_xor.at(flips, (crossings, lines), 1)
    inside = np.bitwise_xor.accumulate(flips, axis=0).reshape(shape[0], _SUBPIXELS, -1).sum(axis=1, dtype=np.uint8)
    return inside.reshape(*shape, _SUBPIXELS).sum(axis=2) / _SUBPIXELS**2


def outlines(region: Region, alignment: Alignment, grid: Grid, near: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Slice index and RAS polygon (points, 3) of each outline of the carried region, which lies round the voxel
    indices `near` (points, 3) of `grid`.
    """
    margin = np.ceil((np.diff(region.depths).max() + 5) / grid.spacing_mm)
    low = np.maximum(np.floor(near.min(axis=0)) - margin, 0).astype(int)
    high = np.minimum(np.ceil(near.max(axis=0)) + margin + 1, grid.shape).astype(int)
    if (high <= low).any():
        return
    for index in range(low[2], high[2]):
        plane = grid.padded((-low[0], -low[1], -index), np.subtract((*high[:2], index + 1), grid.shape))
        coverage = np.pad(region.at(alignment(plane.points()))[..., 0], 1)
        for line in contour_generator(z=coverage.T, line_type="Separate").lines(0.5):
            if len(line) > 3:
                indices = np.asarray(line)[:-1] - 1
                yield index, indices @ plane.voxel_to_world[:3, :2].T + plane.voxel_to_world[:3, 3]
