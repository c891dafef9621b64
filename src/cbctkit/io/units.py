"""What the values of a volume measure."""

from pathlib import Path

import numpy as np
import torch

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.images import AIR_HU, Unit, Volume

_LOWEST_HU = -1024.0
_AIR_BELOW_HU = -800.0


def with_unit(volume: Volume, wanted: Unit | None, path: Path) -> tuple[Volume, list[Check]]:
    """`volume`, whose unit is the one that its file declares, in the `wanted` unit; `None` takes what is found."""
    if wanted == "arbitrary":
        return volume, []
    checks = []
    if volume.unit == "arbitrary":
        low, high = (float(value) for value in volume.data.aminmax())
        if _has_air(volume.data) or (wanted == "HU" and low < -20 and high - low > 100):
            volume, checks = _as_hu(volume, low, path)
        elif wanted == "1/mm" and high < 20:
            volume = Volume(volume.data, volume.grid, "1/mm")
        elif wanted is not None:
            expected = "HU, with air near -1000 and water near 0" if wanted == "HU" else "attenuation per mm"
            raise InputError(
                f"{path} must be in {expected}, but its values run from {low:.4g} to {high:.4g}. "
                "Export it again without windowing, normalising or an offset."
            )
    if wanted is not None:
        volume = volume.to_hu() if wanted == "HU" else volume.to_attenuation()
    return volume, checks


def _has_air(data: torch.Tensor) -> bool:
    sample = data.flatten()[:: max(data.numel() // 200_000, 1) | 1].numpy()
    return bool(np.mean((sample < _AIR_BELOW_HU) & (sample > -1100)) > 0.002)


def _as_hu(volume: Volume, low: float, path: Path) -> tuple[Volume, list[Check]]:
    data, checks = volume.data, []
    if low > _AIR_BELOW_HU:
        message = f"{path.name} holds no air (its lowest value is {low:.0f}). Check that it is in HU and not windowed."
        checks.append(Check("unit", False, message, low))
    elif low < -1100 and (padding := data == low).sum() > 0.001 * data.numel():
        data = data.masked_fill(padding, AIR_HU).clamp_(min=_LOWEST_HU)
        checks.append(Check("padding", True, f"The padding value {low:.0f} was replaced by air.", low))
    return Volume(data, volume.grid, "HU"), checks
