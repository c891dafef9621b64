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
    checks: list[Check] = []
    if volume.unit == "arbitrary":
        low, high = (float(value) for value in volume.data.aminmax())
        if _has_air(volume.data) or (wanted == "HU" and low < -20 and high - low > 100):
            volume, checks = _as_hu(volume, low)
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


def remove_padding(hu: np.ndarray) -> list[Check]:
    """Turn a constant fill far below air, such as -2000 round a circular field, into air, in place."""
    low = float(hu.min())
    if low >= -1100 or np.count_nonzero(padding := hu <= max(low, -1400)) < 0.001 * hu.size:
        return []
    hu[padding] = AIR_HU
    np.maximum(hu, _LOWEST_HU, out=hu)
    return [Check("padding", True, f"The padding value {low:.0f} was replaced by air.", low)]


def _has_air(data: torch.Tensor) -> bool:
    sample = data.flatten()[:: max(data.numel() // 200_000, 1) | 1]
    return bool((sample < _AIR_BELOW_HU).float().mean() > 0.002)


def _as_hu(volume: Volume, low: float) -> tuple[Volume, list[Check]]:
    checks = remove_padding(volume.data.numpy())
    if low > _AIR_BELOW_HU:
        message = f"The CT holds no air (its lowest value is {low:.0f}). Check that it is in HU and not windowed."
        checks.append(Check("unit", False, message, low))
    return Volume(volume.data, volume.grid, "HU"), checks
