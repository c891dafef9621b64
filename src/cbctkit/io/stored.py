"""An array as a file holds it."""

from dataclasses import dataclass, field

import numpy as np

from cbctkit.checks import Check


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


def is_sheared(affine: np.ndarray) -> bool:
    directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return not np.allclose(directions.T @ directions, np.eye(3), atol=1e-4)
