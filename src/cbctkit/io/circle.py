"""A plain circular orbit, described in a few lines of YAML or JSON."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from cbctkit.errors import InputError
from cbctkit.geometry import Trajectory
from cbctkit.io.limits import read_text, reading
from cbctkit.io.rtk import FIELDS, centered_panel, rtk_trajectory

_LENGTH, _ANGLE = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 0.001}, {"deg": 1.0, "rad": 180 / math.pi}
_QUANTITIES = {
    **dict.fromkeys(("source_isocenter", "source_detector", "pixel", "column_offset", "row_offset"), _LENGTH),
    **dict.fromkeys(("start", "arc", "step", "angles", "detector_tilt"), _ANGLE),
}
_FLAGS = ("flip_rows", "flip_columns")
_KEYS = [f"{name}_{next(iter(units))}" for name, units in _QUANTITIES.items()] + ["views", *_FLAGS]


def read_document(path: Path) -> Any:
    """YAML or JSON, with a mapping as a tuple of (key, value) pairs so that repeated keys show."""
    import yaml

    with reading(path, "YAML or JSON"):
        text = read_text(path)
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=tuple)
        try:
            events = list(yaml.parse(text, yaml.BaseLoader))
        except yaml.MarkedYAMLError as error:
            raise ValueError(f"{error.problem} in line {getattr(error.problem_mark, 'line', 0) + 1}") from error
        if any(isinstance(event, yaml.AliasEvent) for event in events):
            raise InputError(f"{path} uses YAML aliases. Write the values out.")
        return _plain(yaml.compose(text, yaml.BaseLoader))


def _plain(node: Any) -> Any:
    if node is None or node.id == "scalar":
        return node and node.value
    if node.id == "mapping":
        return tuple((_plain(key), _plain(value)) for key, value in node.value)
    return [_plain(child) for child in node.value]


def circle_trajectory(
    pairs: tuple[tuple[Any, Any], ...], shape: tuple[int, ...], pixel_mm: np.ndarray | None, path: Path
) -> Trajectory:
    """The orbit in RTK's frame, for projections of `shape`. `pixel_mm` is used where the file gives no pitch."""
    values = _values(pairs, path)
    pitch = values.get("pixel", pixel_mm)
    if pitch is None or not {"source_isocenter", "source_detector"} <= values.keys():
        raise InputError(f"{path} needs source_isocenter_mm, source_detector_mm and pixel_mm. Add what is missing.")
    if not (0 < values["source_isocenter"].min() <= values["source_detector"].min()):
        raise InputError(f"In {path} source_detector_mm must be at least source_isocenter_mm, and both positive.")
    if pitch.size > 2 or pitch.min() <= 0:
        raise InputError(f"In {path} pixel_mm must be one positive number, or [row pitch, column pitch].")
    angles = _angles(values, shape[0], path)
    parameters = np.zeros((len(angles), len(FIELDS)))
    values["angles"] = angles
    columns = {"source_isocenter": 0, "source_detector": 1, "angles": 2, "detector_tilt": 4}
    for name, column in (columns | {"column_offset": 7, "row_offset": 8}).items():
        if np.size(values.get(name, 0)) not in (1, len(angles)):
            raise InputError(f"In {path} {name} must be one number, or one for each of the {len(angles)} views.")
        parameters[:, column] = values.get(name, 0)
    row_mm, column_mm = np.broadcast_to(pitch, 2) * [-1 if values.get(flag) else 1 for flag in _FLAGS]
    return rtk_trajectory(parameters, shape[1:], centered_panel(shape[1:], (row_mm, column_mm)))


def _values(pairs: tuple[tuple[Any, Any], ...], path: Path) -> dict[str, Any]:
    """Flags, and arrays in mm and degrees, by their names without the unit."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        spelt = str(key).strip().lower().replace("centre", "center")
        name, _, unit = spelt.rpartition("_")
        if spelt in _FLAGS and str(value).lower() in ("true", "false", "yes", "no"):
            name, parsed = spelt, np.array(str(value).lower() in ("true", "yes"))
        elif spelt in _FLAGS:
            raise InputError(f"In {path} {key} must be true or false, but is {value!r}.")
        elif spelt == "views":
            name, parsed = spelt, _numbers(key, value, path)
        elif unit in _QUANTITIES.get(name, ()):
            parsed = _numbers(key, value, path) * _QUANTITIES[name][unit]
        else:
            raise InputError(f"{path} has the unknown key {key!r}. Keys carry their unit: {', '.join(_KEYS)}.")
        if name in values:
            raise InputError(f"{path} gives {name} twice. Keep one.")
        values[name] = parsed
    return values


def _numbers(key: str, value: Any, path: Path) -> np.ndarray:
    try:
        numbers = np.array([float(str(each)) for each in (value if isinstance(value, list) else [value])])
    except ValueError:
        numbers = np.array([])
    if not numbers.size or not np.isfinite(numbers).all():
        raise InputError(f"In {path} {key} must be a number like 0.4, or a list of them, but is {str(value)[:40]!r}.")
    return numbers


def _angles(values: dict[str, Any], views: int, path: Path) -> np.ndarray:
    given = values.keys() & {"angles", "arc", "step"}
    if len(given) > 1 or {"angles", "start"} <= values.keys():
        raise InputError(f"{path} must give angles_deg alone, or start_deg with one of arc_deg and step_deg.")
    if any(np.size(values.get(name, 0)) > 1 for name in ("start", "arc", "step", "views")):
        raise InputError(f"In {path} start, arc, step and views must each be one number.")
    if values.get("views", views) != views:
        raise InputError(f"{path} has {values['views'][0]:g} views but the scan has {views}. Check that they match.")
    if "angles" in given:
        return values["angles"]
    return values.get("start", 0) + np.arange(views) * values.get("step", values.get("arc", 360) / views)
