"""From slices at their true positions to a regular, rectangular lattice."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from cbctkit.checks import Check
from cbctkit.io.dicom.stacks import Stack
from cbctkit.io.limits import require_shape

_TOLERANCE = 0.05  # of a voxel; positions are often rounded


def regular_volume(
    array: np.ndarray, stack: Stack, fill: float, path: Path
) -> tuple[np.ndarray, np.ndarray, list[Check]]:
    """`array` (slices, rows, columns), resampled where it must be; its LPS affine; and what was done."""
    first, depths, checks = stack.slices[0], stack.depths - stack.depths[0], []
    affine = np.eye(4)
    affine[:3] = np.column_stack([*first.steps, stack.normal, first.position])
    offsets = np.linalg.solve(affine[:3, :3], (np.array([each.position for each in stack.slices]) - first.position).T)[
        :2
    ]
    if np.abs(offsets).max() > _TOLERANCE:
        tilt_deg = np.degrees(np.arctan2(np.linalg.norm(offsets[:, -1] @ first.steps), depths[-1]))
        message = f"The slices are tilted by {tilt_deg:.1f}° against the couch, and were resampled to a regular grid."
        checks.append(Check("gantry tilt", True, message, float(tilt_deg)))
        corner = np.floor(offsets.min(axis=1) + _TOLERANCE)
        array = _shifted(array, offsets.T - corner, fill, path)
        affine[:3, 3] += corner @ first.steps
    if len(depths) == 1:
        affine[:3, 2] *= float(first.value("PixelMeasuresSequence", "SliceThickness") or 1)
        return array, affine, [Check("slice spacing", False, "The series has one slice only.")]
    step_mm = depths[-1] / (len(depths) - 1)
    if np.abs(depths / step_mm - np.arange(len(depths))).max() > _TOLERANCE:
        gaps = np.diff(depths)
        count = round(depths[-1] / np.quantile(gaps, 0.25, method="lower")) + 1
        require_shape((count, *array.shape[1:]), path)
        step_mm = depths[-1] / (count - 1)
        array = _interpolated(array, np.interp(np.arange(count) * step_mm, depths, np.arange(len(depths))))
        message = (
            f"Slices are missing or unevenly spaced: gaps run from {gaps.min():.3g} to {gaps.max():.3g} mm, the widest "
            f"after {stack.depths[gaps.argmax()]:.1f} mm. They keep their positions, interpolated to {step_mm:.3g} mm."
        )
        checks.append(Check("slice spacing", False, message, float(gaps.max())))
    affine[:3, 2] *= step_mm
    return array, affine, checks


def _shifted(array: np.ndarray, offsets: np.ndarray, fill: float, path: Path) -> np.ndarray:
    """Each slice moved by its (columns, rows) offset, on a canvas that holds them all."""
    shape = tuple(int(count) for count in array.shape[1:] + np.ceil(offsets.max(axis=0)[::-1] - _TOLERANCE))
    require_shape((len(array), *shape), path)
    result = np.empty((len(array), *shape), np.float32)
    for image, offset, canvas in zip(array, offsets, result, strict=True):
        ndimage.affine_transform(image, np.eye(2), -offset[::-1], shape, canvas, 1, "grid-constant", fill)
    return result


def _interpolated(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    result = np.empty((len(indices), *array.shape[1:]), np.float32)
    for index, image in zip(indices, result, strict=True):
        below = min(int(index), len(array) - 2)
        image[:] = array[below] + np.float32(index - below) * (array[below + 1] - array[below])
    return result
