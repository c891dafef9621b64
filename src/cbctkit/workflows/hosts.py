"""What MONAI Label and MONAI Deploy need from both bundles: they pass one tensor called "image" and take "pred"."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform

from cbctkit.geometry import Grid
from cbctkit.images import Unit, Volume
from cbctkit.reports.page import plain
from cbctkit.workflows.inference import named, stem


def as_meta_tensor(volume: Volume, **meta: Any) -> MetaTensor:
    """`volume` with one channel, (1, i, j, k), and the metadata of an image that MONAI loaded."""
    affine = torch.tensor(volume.grid.voxel_to_world)
    meta |= {"original_affine": affine, "spatial_shape": volume.grid.shape, "unit": volume.unit}
    return MetaTensor(volume.data[None], affine=affine, meta=meta)


def as_volume(image: MetaTensor, unit: Unit = "arbitrary") -> Volume:
    """The volume in a tensor (..., i, j, k) whose other axes have length 1; `unit` holds unless it states one."""
    data = image.as_tensor().reshape(image.shape[-3:])
    return Volume(data, Grid(data.shape, image.affine.reshape(4, 4).cpu().numpy()), image.meta.get("unit", unit))


def companion(request: Mapping[str, Any], role: str) -> Any:
    """The second input of a request: its entry `role`, the file uploaded as "label", or ROLE/NAME beside the image."""
    for key in (role, "label"):
        if request.get(key) is not None:
            return request[key]
    if isinstance(request["image"], str | Path) and (folder := Path(request["image"]).parent / role).is_dir():
        return named(folder, stem(Path(request["image"])))
    return None


def requested(request: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The options in `defaults`, each taken from the request if it is there."""
    return {name: request.get(name, default) for name, default in defaults.items()}


class KeepResultd(MapTransform):
    """Stops MONAI Label from giving "pred" the input's shape and affine, or an integer type. Adds the checks."""

    def __init__(self) -> None:
        super().__init__("pred")

    def __call__(self, data: Mapping[Any, Any]) -> dict[Any, Any]:
        result = {key: plain(data["pred"].meta[key]) for key in ("unit", "settings", "checks")}
        extension = data.get("result_extension") or ".nii.gz"
        return {
            **data,
            "image": data["pred"],
            "result": result,
            "result_dtype": "float32",
            "result_extension": extension,
        }
