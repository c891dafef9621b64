"""Scores of a synthetic CT against today's patient."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from cbctkit.geometry import Alignment
from cbctkit.images import Volume, resample, smooth
from cbctkit.metrics import dice, mae
from sct_fusion.filters import grown, quantile, shrunk
from sct_fusion.preparation import working_cbct, working_pair
from sct_fusion.quality import depth_change_mm
from sct_fusion.tissues import CLASSES_HU, GAS_BELOW_HU, body_mask, lung_mask

_CHANGED_HU = 250.0
_METAL_HU = 800.0  # thin metal at 2 mm, where the planning CT has no bone
_LEAST_GAS_ML = 5.0


class Reference:
    """`truth` (HU) within the mask `field`. With the true `alignment`, changed anatomy and landmarks are scored too."""

    def __init__(
        self, truth: Volume, field: torch.Tensor, planning_ct: Volume | None = None, alignment: Alignment | None = None
    ) -> None:
        body = body_mask(truth)
        self.truth, self.field, self.body, self.alignment = truth, field, body & field, alignment
        self.bowel = shrunk(body, (2, 2, 0)) & field & ~grown(lung_mask(truth, body), 2)
        self.changed = torch.zeros_like(field)
        if planning_ct is not None and alignment is not None:
            difference = truth.data - resample(planning_ct, truth.grid, alignment).data
            large = (difference.abs() > _CHANGED_HU) & (smooth(difference, 1.0).abs() > _CHANGED_HU / 2)
            self.changed = large & field & grown(body, 5)

    def scores(self, volume: Volume, alignment: Alignment | None = None) -> dict[str, float]:
        """NaN stands for a score that does not apply."""
        image = resample(volume, self.truth.grid, antialias=False)
        hu, truth = image.data, self.truth.data
        gas, found = (self.bowel & (each < GAS_BELOW_HU) for each in (truth, hu))
        gas_ml = int(gas.sum()) * self.truth.grid.spacing_mm.prod() / 1000
        inside = image.with_data(torch.where(self.field, hu, truth))
        depths = [depth_change_mm(inside, truth, axis, reverse=reverse) for axis in (0, 1) for reverse in (False, True)]
        scores = {
            "mae_hu": mae(hu, truth, self.body),
            "changed_mae_hu": mae(hu, truth, self.changed),
            "gas_dice": dice(found, gas) if gas_ml > _LEAST_GAS_ML else math.nan,
            "path_error_mm": float(torch.stack(depths)[:, self.body].abs().mean()),
        }
        if alignment is not None and self.alignment is not None:
            landmarks = self.truth.grid.points()[self.body][::29]
            scores["landmark_mm"] = float((alignment(landmarks) - self.alignment(landmarks)).norm(dim=1).mean())
        return scores


class MeasuredReference:
    """A real pair has no truth. Its CBCT shows where gas and metal are, and its planning CT what tissue should read.

    `structures` maps a name to its regions on the CBCT and on the planning CT.
    """

    def __init__(self, cbct: Volume, planning_ct: Volume, structures: Mapping[str, tuple[Any, Any]]) -> None:
        self.cbct, self.planning_ct, self.structures = working_cbct(cbct), planning_ct, structures

    def scores(self, volume: Volume, alignment: Alignment | None = None) -> dict[str, float]:
        """Without an `alignment`, the images are taken to be aligned as they lie."""
        image, field = resample(volume, self.cbct.grid), self.cbct.field
        pair = working_pair(self.cbct, self.planning_ct, alignment or Alignment())
        low, high = CLASSES_HU["soft tissue"]
        soft = field & pair.has_ct & (pair.ct > low) & (pair.ct < high)
        inner = shrunk(body_mask(image.with_data(pair.corrected)), (6, 6, 0))
        gas = inner & (pair.corrected < GAS_BELOW_HU - 200)
        metal = inner & pair.has_ct & (pair.corrected > _METAL_HU) & (pair.ct < 200)
        scores = {
            "soft_tissue_hu": quantile(image.data[soft], 0.5) - quantile(pair.ct[soft], 0.5)
            if soft.any()
            else math.nan,
            "gas_kept": float((image.data[gas] < GAS_BELOW_HU).float().mean()),
            "metal_kept": float((image.data[metal] > _METAL_HU / 2).float().mean()),
        }
        if alignment is None:
            return scores
        covered = resample(self.planning_ct.with_data(torch.ones_like(self.planning_ct.data)), image.grid, fill=0)
        points = image.grid.points()[field & (covered.data > 0.5)]  # the same region for every method
        for name, regions in self.structures.items():
            places = (points, alignment(points))
            drawn, carried = (torch.from_numpy(each.at(at)) > 0.5 for each, at in zip(regions, places, strict=True))
            scores[f"dice_{name}"] = dice(carried, drawn)
        return scores
