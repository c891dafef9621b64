"""The patients that training and evaluation use."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cbctkit.errors import InputError
from cbctkit.images import Volume
from cbctkit.io import IMAGE_SUFFIXES, read_volume
from cbctkit.simulation import torso_phantom


def find_cases(dataset_dir: str | None, phantom_seeds: tuple[int, int] = (100, 108)) -> list[dict[str, Any]]:
    if dataset_dir is None:
        print("No --dataset_dir was given, so this run uses built-in phantoms.")
        return [{"phantom": seed} for seed in range(*phantom_seeds)]
    files = sorted(path for path in Path(dataset_dir).glob("*") if path.name.endswith(IMAGE_SUFFIXES))
    if not files:
        raise InputError(f"There are no CTs in {dataset_dir}.")
    return [{"label": path} for path in files]


def load_case(case: Mapping[str, Any]) -> tuple[Volume | None, Volume]:
    """The CBCT, if there is one, and the CT in HU."""
    if "phantom" in case:
        return None, torso_phantom(seed=case["phantom"])
    return read_volume(case["image"]) if "image" in case else None, read_volume(case["label"], unit="HU")
