"""An array as a file holds it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.io.limits import require_shape

UNIT_KEY = "cbctkit_unit"


@dataclass(frozen=True, eq=False)
class StoredImage:
    """`array` is (k, j, i): slices or views, then rows, then columns.

    `voxel_to_world` maps (i, j, k) to RAS mm, and is `None` where the file has no positions. `unit` is the one that the
    file declares, if any.
    """

    array: np.ndarray
    voxel_to_world: np.ndarray | None = None
    unit: str | None = None
    checks: list[Check] = field(default_factory=list)


def volume_shape(shape: Sequence[int], path: Path, *, channels: int = 1) -> tuple[int, ...]:
    """The three counts of a header's shape, which must be that of one scalar image within the size limit."""
    counts = (*shape, 1, 1)
    require_shape(shape, path)
    if max(counts[3:], default=1) > 1 or channels != 1:
        raise InputError(
            f"{path} must hold one 3D image of real numbers, but has shape {tuple(shape)} and {channels} values per "
            "voxel. Save the wanted frame or channel on its own."
        )
    return counts[:3]


def as_float32(array: np.ndarray) -> np.ndarray:
    """Contiguous and writable, as PyTorch needs it; copied only if it must be."""
    return np.require(array, np.float32, ["C", "W"])


def reversed_axes(data: torch.Tensor) -> torch.Tensor:
    """A contiguous (k, j, i) copy of (i, j, k). Transposing plane by plane stays in the cache, and is much faster."""
    result = data.new_empty(data.shape[::-1])
    for target, plane in zip(result.unbind(1), data.unbind(1), strict=True):
        target.copy_(plane.contiguous().T.contiguous())
    return result


def itk_affine(origin: ArrayLike, spacing: ArrayLike, direction: np.ndarray) -> np.ndarray:
    """The 4×4 affine of an ITK image of any dimension; `direction` holds its matrix by rows."""
    axes = np.size(spacing)
    affine, spatial = np.eye(4), min(axes, 3)
    affine[:spatial, :spatial] = (direction.reshape(axes, axes) * spacing)[:3, :3]
    affine[:spatial, 3] = np.asarray(origin)[:3]
    return affine


def itk_placement(affine: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Origin, spacing and direction."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    return affine[:3, 3], spacing, affine[:3, :3] / spacing + 0.0


def is_sheared(affine: np.ndarray) -> bool:
    direction = itk_placement(affine)[2]
    return not np.allclose(direction.T @ direction, np.eye(3), atol=1e-4)
