"""0.2 MAE + 0.1 (1 - SSIM) + 0.7 perceptual, and 0.001 MSE on the warped CT (section 2)."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from cbctkit.errors import InputError
from cbctkit.io.limits import reading
from cbctkit.metrics import ssim_map
from cbctkit.workflows.weights import read_tensors
from sct_fusion.paper.sampling import HU_PER_UNIT, to_units

VGG_MODEL = "timm/vgg16.tv_in1k"
WEIGHTS = {"mae": 0.2, "one_minus_ssim": 0.1, "perceptual": 0.7, "registration": 1e-3}
_SSIM_RANGE = 2000 / HU_PER_UNIT
_VGG_BLOCKS = ((3, 64, 64), (64, 128, 128), (128, 256, 256, 256), (256, 512, 512, 512))


def vgg_features(weights: str | Path | None = None) -> nn.Sequential:
    """VGG16's `features[:23]`, which end at relu4_3, with ImageNet weights from a file or from Hugging Face."""
    layers: list[nn.Module] = []
    for widths in _VGG_BLOCKS:
        for before, after in pairwise(widths):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(inplace=True)]
        layers.append(nn.MaxPool2d(2))
    features, path = nn.Sequential(*layers[:23]), Path(weights or _downloaded_vgg())
    names = list(features.state_dict())
    with reading(path, "VGG16's weights"):
        if path.suffix == ".safetensors":
            from safetensors import safe_open

            with safe_open(path, "pt") as file:
                features.load_state_dict({name: file.get_tensor(f"features.{name}") for name in names})
        else:
            tensors = read_tensors(path)
            features.load_state_dict({name: tensors[f"features.{name}"] for name in names})
    return features.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _downloaded_vgg() -> str:
    try:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(VGG_MODEL, "model.safetensors")
    except Exception as error:
        raise InputError(
            f"The perceptual loss needs VGG16's ImageNet weights, but {VGG_MODEL} could not be downloaded "
            f"({type(error).__name__}). Give its model.safetensors, or torchvision's .pth file, as --vgg_weights."
        ) from error


class PaperLoss(nn.Module):
    """The objective `(network, batch) -> scalars`. In training VGG16 sees every `slice_step`-th axial slice."""

    def __init__(self, vgg_weights: str | Path | None = None, *, slice_step: int = 1) -> None:
        super().__init__()
        self.vgg, self.slice_step = vgg_features(vgg_weights), slice_step

    def forward(self, network: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        cbct, ct, target = (to_units(batch[key]) for key in ("cbct", "ct", "target"))
        outputs = network(cbct, ct)
        step = min(self.slice_step, target.shape[-1])
        terms = self.terms(outputs["sct"], target, slice(int(torch.randint(step, ())), None, step))
        if "warped_ct" in outputs:
            terms["registration"] = F.mse_loss(outputs["warped_ct"], target)
        return {"loss": torch.stack([WEIGHTS[name] * term for name, term in terms.items()]).sum(), **terms}

    def terms(self, image: torch.Tensor, target: torch.Tensor, slices: slice = slice(None)) -> dict[str, torch.Tensor]:
        """The paper's three scores of images (batch, 1, i, j, k) whose standard deviation is about 1."""
        image_features, target_features = (self._features(each[..., slices]) for each in (image, target))
        return {
            "mae": F.l1_loss(image, target),
            "one_minus_ssim": 1 - ssim_map(image + 1, target + 1, data_range=_SSIM_RANGE).mean(),
            "perceptual": F.l1_loss(image_features.float(), target_features.float()),
        }

    def _features(self, image: torch.Tensor) -> torch.Tensor:
        slices = image.movedim(-1, 1).flatten(0, 1).expand(-1, 3, -1, -1)
        return self.vgg(slices.contiguous(memory_format=torch.channels_last))
