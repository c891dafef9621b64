"""Arrays that know where they are and what they measure."""

from cbctkit.images.resampling import enlarged, reduced, resample, second_difference, smooth
from cbctkit.images.scan import Scan
from cbctkit.images.volume import AIR_HU, WATER_PER_MM, Unit, Volume

__all__ = [
    "AIR_HU",
    "WATER_PER_MM",
    "Scan",
    "Unit",
    "Volume",
    "enlarged",
    "reduced",
    "resample",
    "second_difference",
    "smooth",
]
