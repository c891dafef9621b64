"""The `preprocessing` and `inferer` that MONAI Label and MONAI Deploy take from inference.json."""

from collections.abc import Mapping
from typing import Any

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.transforms import MapTransform

from cbctkit.errors import InputError
from cbctkit.images import Scan
from cbctkit.io import read_scan
from cbctkit.workflows.hosts import as_meta_tensor, companion, requested
from trajectory_recon.methods import reconstruct

_READING = ("flat", "dark", "air", "pixel_mm", "patient_position")


class ReadScand(MapTransform):
    """Makes "image" the line integrals (1, views, rows, columns), with the trajectory and options in its metadata.

    It is given as a path, or as a tensor that has its "trajectory" already. `defaults` are options of the job.
    """

    def __init__(self, **defaults: Any) -> None:
        super().__init__("image")
        self.defaults = defaults

    def __call__(self, data: Mapping[Any, Any]) -> dict[Any, Any]:
        image, options = data["image"], requested(data, self.defaults)
        reading = {name: options.pop(name, None) for name in _READING}
        if isinstance(image, MetaTensor) and "trajectory" in image.meta:
            scan = Scan(image.as_tensor().reshape(image.shape[-3:]), image.meta["trajectory"])
        elif (geometry := companion(data, "geometry")) is not None:
            scan = read_scan(image, geometry, **reading)
        else:
            raise InputError("The geometry is missing. Give its path as 'geometry', or upload it as 'label'.")
        return {**data, "image": MetaTensor(scan.data[None], meta={"trajectory": scan.trajectory, "options": options})}


class ReconstructionInferer(Inferer):
    """From the batch of one that `ReadScand` made to a volume (1, 1, i, j, k) with its own affine."""

    def __call__(self, inputs: Any, network: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        options = dict(inputs.meta["options"])
        hu, water_per_mm = options.pop("hu"), options.pop("water_per_mm")
        result = reconstruct(Scan(inputs.as_tensor()[0, 0], inputs.meta["trajectory"]), network=network, **options)
        volume = result.volume.to_hu(water_per_mm) if hu else result.volume
        return as_meta_tensor(volume, settings=result.settings, checks=result.checks)[None]
