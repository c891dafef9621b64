"""The `preprocessing` and `inferer` that MONAI Label and MONAI Deploy take from inference.json."""

from collections.abc import Mapping
from typing import Any

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.transforms import MapTransform

from cbctkit.images import Unit, Volume
from cbctkit.io import read_volume
from cbctkit.workflows.hosts import as_meta_tensor, as_volume, companion, requested
from sct_fusion.methods import synthesize


class ReadPaird(MapTransform):
    """Makes "image" the CBCT, with the planning CT and the options in its metadata. Inputs are paths or tensors."""

    def __init__(self, method: str = "learned", affine: bool = False, stiffness: float = 1.0) -> None:
        super().__init__("image")
        self.defaults = {"method": method, "affine": affine, "stiffness": stiffness}

    def __call__(self, data: Mapping[Any, Any]) -> dict[Any, Any]:
        source = companion(data, "planning_ct")
        planning_ct = None if source is None else _volume(source, "HU")
        options = requested(data, self.defaults)
        return {**data, "image": as_meta_tensor(_volume(data["image"], None), planning_ct=planning_ct, options=options)}


class SynthesisInferer(Inferer):
    """From the batch of one that `ReadPaird` made to HU (1, 1, i, j, k), with the alignment in its metadata."""

    def __call__(self, inputs: Any, network: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        planning_ct = inputs.meta["planning_ct"] and inputs.meta["planning_ct"].to(inputs.device)
        result = synthesize(as_volume(inputs), planning_ct, network=network, **inputs.meta["options"])
        settings = result.settings | {"planning_ct": planning_ct is not None}
        return as_meta_tensor(result.volume, alignment=result.alignment, settings=settings, checks=result.checks)[None]


def _volume(source: Any, unit: Unit | None) -> Volume:
    return as_volume(source, unit or "arbitrary") if isinstance(source, MetaTensor) else read_volume(source, unit=unit)
