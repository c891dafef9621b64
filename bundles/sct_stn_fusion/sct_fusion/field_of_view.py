"""Where a CBCT holds measurements.

Scanners pad the rest of the volume with one value, and many clip air to the same value. So a padded voxel may be
unmeasured tissue or measured air, and only the shape of the field tells which. A plain FDK pads nothing.
"""

import itertools

import numpy as np
import torch
from scipy import ndimage, spatial

from cbctkit.errors import InputError
from cbctkit.geometry import Grid
from cbctkit.images import Volume
from sct_fusion.filters import spanned

_LEAST_RING_MM = 50.0  # radius
_END_MM = 12.0  # the field's ends may be conical or tilted
_MIN_ARC_DEG = 50.0
_ARC_TOLERANCE = 1.2  # voxels


def find_field_of_view(cbct: Volume) -> Volume:
    """1 where `cbct` was measured and 0 elsewhere, on every n-th voxel of its lattice (about 2 mm)."""
    steps = np.maximum(np.floor(2.01 / cbct.grid.spacing_mm), 1).astype(int)
    values = cbct.data[:: steps[0], :: steps[1], :: steps[2]].cpu().numpy()
    grid = Grid(values.shape, cbct.grid.voxel_to_world @ np.diag([*steps, 1]))
    support = _support(values)
    if min(np.count_nonzero(support.any(axis=axes)) for axes in ((0, 1), (0, 2), (1, 2))) < 4:
        raise InputError("The CBCT is blank, or under 4 voxels thick. Check that this is the reconstructed volume.")
    field = None if support.all() else _cylinder(support, grid.spacing_mm)
    if field is None:
        field = _box(support) & _within_bright_ring(values, grid.spacing_mm)
    return Volume(torch.from_numpy(np.ascontiguousarray(field)).to(cbct.data.device), grid)


def _support(values: np.ndarray) -> np.ndarray:
    """Voxels that are neither padding nor part of a blank slice."""
    support = np.ones(values.shape, bool)
    for axes in ((0, 1), (0, 2), (1, 2)):
        support &= np.ptp(values, axis=axes, keepdims=True) > 0
    if not support.any():
        return support
    box = values[ndimage.find_objects(support.view(np.uint8))[0]]
    edges = [np.moveaxis(box, axis, 0)[:, [0, -1]][:, :, [0, -1]].ravel() for axis in range(3)]
    levels, counts = np.unique(np.concatenate(edges), return_counts=True)
    if counts.max() > 0.3 * counts.sum():
        padded = values == levels[counts.argmax()]
        support &= ~ndimage.binary_opening(padded, np.ones((2, 2, 2)), border_value=1)
    return support


def _cylinder(support: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray | None:
    """The field as a stack of discs, if `support` has a round wall about one of its axes."""
    walls = [_round_wall(support.sum(axis=axis) > 1, np.delete(spacing_mm, axis)) for axis in range(3)]
    axis = int(np.argmax([arc_deg for arc_deg, _ in walls]))
    arc_deg, distance_mm = walls[axis]
    if arc_deg < _MIN_ARC_DEG:
        return None
    slices = np.moveaxis(support, axis, 0)
    discs = distance_mm <= (slices * distance_mm).max(axis=(1, 2), keepdims=True)
    inner = ndimage.binary_erosion(slices.any(axis=(1, 2)), iterations=int(np.ceil(_END_MM / spacing_mm[axis])))
    inner |= slices.sum(axis=(1, 2)) > 0.9 * slices[inner].sum(axis=(1, 2)).mean() if inner.any() else False
    discs[~inner] &= spanned(torch.from_numpy(slices[~inner]), (1, 2)).numpy()
    return np.moveaxis(discs, 0, axis)


def _round_wall(shadow: np.ndarray, spacing_mm: np.ndarray) -> tuple[float, np.ndarray]:
    """The circle round a 2D mask that it follows furthest: for how many degrees, and distances to its centre."""
    pixels_mm = np.moveaxis(np.indices(shadow.shape), 0, -1) * spacing_mm
    outline = pixels_mm[shadow & ~ndimage.binary_erosion(shadow)]
    if len(outline) < 12 or shadow.sum() > 0.95 * shadow.any(axis=0).sum() * shadow.any(axis=1).sum():  # a rectangle
        return 0.0, pixels_mm[..., 0]
    corners = outline[spatial.ConvexHull(outline, qhull_options="QJ").vertices]
    triples = np.array(list(itertools.combinations(corners[:: max(len(corners) // 16, 1)], 3)))
    sides, squares = triples[:, 1:] - triples[:, :1], (triples**2).sum(axis=2)
    centers = (np.linalg.pinv(2 * sides) @ (squares[:, 1:] - squares[:, :1])[..., None])[..., 0]
    distances = spatial.distance.cdist(centers, outline)
    radii = distances.max(axis=1)
    touching = (distances > radii[:, None] - _ARC_TOLERANCE * spacing_mm.max()).sum(axis=1)
    touching[radii > 0.75 * max(spacing_mm * shadow.shape)] = 0  # a straight cut
    best = touching.argmax()
    arc_deg = np.degrees(touching[best] * spacing_mm.mean() / radii[best])
    return float(arc_deg), np.linalg.norm(pixels_mm - centers[best], axis=-1)


def _within_bright_ring(values: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray | bool:
    """The inside of the ring that a plain FDK draws round a cut patient, about a central axis; without one, `True`.

    Unlike a skull or a phantom's shell, that ring has haze beyond it, not air.
    """
    for axis in range(3):
        image, pixel_mm = values.mean(axis=axis), np.delete(spacing_mm, axis)
        center, step_mm = (np.array(image.shape) - 1) / 2, pixel_mm.max()
        radii_mm = np.arange(0, np.linalg.norm(center * pixel_mm), step_mm / 2)
        turns = np.linspace(0, 2 * np.pi, 180, endpoint=False)
        offsets = np.stack([np.cos(turns), np.sin(turns)])[:, None] * radii_mm[:, None] / pixel_mm[:, None, None]
        rings = np.ma.masked_invalid(
            ndimage.map_coordinates(image, center[:, None, None] + offsets, order=1, cval=np.nan)
        )
        rises = rings[6:] - rings[:-6]  # across three voxels
        candidates = np.flatnonzero(
            (rises.count(axis=1) > 60) & (radii_mm[6:] > max(0.4 * radii_mm[-1], _LEAST_RING_MM))
        )
        if not len(candidates):
            continue
        best = candidates[rises[candidates].mean(axis=1).argmax()]
        dark, bright = np.quantile(rings[: best + 1].compressed(), (0.01, 0.9))
        beyond = np.append(rings[best + 10 : best + 18].compressed(), dark)
        is_steep = rises[best].mean() > 0.6 * (bright - dark) and (rises[best] > 0).mean() > 0.7
        if is_steep and np.quantile(beyond, 0.1) > dark:
            distance_mm = np.linalg.norm((np.moveaxis(np.indices(image.shape), 0, -1) - center) * pixel_mm, axis=-1)
            return np.expand_dims(distance_mm <= radii_mm[best + 1], axis)
    return True


def _box(support: np.ndarray) -> np.ndarray:
    """The whole volume, less blank slices beside a flat cut through the patient."""
    field = np.ones_like(support)
    for axis in range(3):
        areas = np.moveaxis(support, axis, 0).sum(axis=(1, 2))
        gaps, count = ndimage.label(areas == 0)
        for gap in range(1, count + 1):
            if areas[ndimage.binary_dilation(gaps == gap)].max() > 0.4 * areas.max():
                np.moveaxis(field, axis, 0)[gaps == gap] = False
    return field
