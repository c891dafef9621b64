"""The paper's artificial misalignment of the planning CT (section 2.1)."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Randomizable
from scipy.spatial.transform import Rotation

from cbctkit.errors import InputError
from cbctkit.geometry import Alignment, Grid
from cbctkit.images import Volume, resample


def affine_about(center_mm: np.ndarray, scales: np.ndarray, angles_deg: np.ndarray, shift_mm: np.ndarray) -> np.ndarray:
    """Where a point goes (4×4, RAS mm), as in TorchIO: turned about y, x and z, then shifted, then scaled."""
    linear = np.diag(scales) @ Rotation.from_euler("ZXY", np.asarray(angles_deg)[[2, 0, 1]], degrees=True).as_matrix()
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([linear, center_mm + scales * shift_mm - linear @ center_mm])
    return matrix


class RandMisalignd(Randomizable, MapTransform):
    """TorchIO's `RandomAffine` with scales 1 ± 0.5·alpha_a, angles ± 22.5°·alpha_a and shifts of 0 to 0.05·alpha_a mm.

    `couch_mm` adds a shift of up to that much either way along each axis. Images are `MetaTensor`s (channels, i, j, k).
    The true map, from points of the original to points of the result, is stored under `alignment_key` as a 4×4 tensor,
    so that batches collate; `alignment` holds the same as an `Alignment`.
    """

    def __init__(
        self, keys: KeysCollection, alpha_a: float, *, couch_mm: float = 0.0, alignment_key: str = "alignment"
    ) -> None:
        MapTransform.__init__(self, keys)
        if not (0 <= alpha_a < 2 and couch_mm >= 0):
            raise InputError(
                f"alpha_a must be from 0 to below 2 and couch_mm at least 0, but got {alpha_a}, {couch_mm}."
            )
        self.alpha_a, self.couch_mm, self.alignment_key = alpha_a, couch_mm, alignment_key

    def randomize(self, data: Any = None) -> None:
        self.scales = 1 + self.alpha_a * self.R.uniform(-0.5, 0.5, 3)
        self.angles_deg = self.alpha_a * self.R.uniform(-22.5, 22.5, 3)
        self.shift_mm = self.alpha_a * self.R.uniform(0, 0.05, 3) + self.couch_mm * self.R.uniform(-1, 1, 3)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        self.randomize()
        grids = {key: Grid(data[key].shape[1:], data[key].affine.cpu().numpy()) for key in self.key_iterator(data)}
        center_mm = next(iter(grids.values())).center_mm
        self.alignment = Alignment(affine_about(center_mm, self.scales, self.angles_deg, self.shift_mm))
        backwards = Alignment(np.linalg.inv(self.alignment.matrix)) if self.alpha_a or self.couch_mm else None
        for key, grid in grids.items():
            channels = [
                resample(Volume(channel, grid), grid, backwards, fill=float(channel.min()), antialias=False).data
                for channel in data[key].as_tensor()
            ]
            result[key] = MetaTensor(torch.stack(channels), meta=dict(data[key].meta))
        result[self.alignment_key] = torch.tensor(self.alignment.matrix)
        return result
