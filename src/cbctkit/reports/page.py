"""The contents of a report, and the two files that hold them."""

import base64
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jinja2

import cbctkit
from cbctkit.checks import Check


@dataclass(frozen=True)
class Picture:
    """An image file's `content`; `aspect` is its width over its height, and `sides` name its left and top."""

    label: str
    media_type: str
    content: bytes = field(repr=False)
    aspect: float
    sides: Sequence[str] = ("", "")

    @property
    def uri(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Figure:
    """A row of pictures."""

    title: str
    caption: str
    pictures: list[Picture]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """One job. `measurements` holds tables of named numbers, `timings` seconds. Nothing names a patient or a file."""

    title: str
    method: str
    weights_sha256: str | None = None
    inputs: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    measurements: dict[str, dict[str, float]] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)
    curves: dict[str, dict[int, float]] = field(default_factory=dict, repr=False)
    figures: list[Figure] = field(default_factory=list, repr=False)

    @property
    def warnings(self) -> list[str]:
        return [check.message for check in self.checks if not check.passed]

    def record(self) -> dict[str, Any]:
        """All but the figures, ready for JSON."""
        fields = {name: value for name, value in vars(self).items() if name not in ("title", "figures")}
        return plain({"version": cbctkit.__version__} | fields)


def plain(value: Any) -> Any:
    """`value` in the types of strict JSON; NaN and infinity become `None`."""
    if isinstance(value, Check):
        value = asdict(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_result(record: dict[str, Any], folder: Path) -> None:
    (folder / "result.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def write_report(summaries: Sequence[Summary], folder: Path) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["shown"] = _shown
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    page = template.render(summaries=summaries, version=cbctkit.__version__)
    (folder / "report.html").write_text(page, encoding="utf-8")


def _shown(value: Any) -> str:
    value = plain(value)
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_shown(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(_shown(item) for item in value)
    return "–" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
