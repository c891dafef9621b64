"""Resumable runs of a bundle's variant, for the scripts that reproduce the papers' tables."""

import csv
import json
import time
from pathlib import Path
from typing import Any

import monai.bundle

from cbctkit.workflows.runs import Row

BUNDLES = Path(__file__).resolve().parents[1] / "bundles"
_LABELS = ("case", "method", "views", "alpha_a")


def claim(folder: Path, settings: dict[str, Any]) -> None:
    """Record `settings` in `folder`, or stop if it holds runs that were made with others."""
    record, text = folder / "settings.json", json.dumps(settings, indent=2, default=str)
    if record.exists() and record.read_text() != text:
        raise SystemExit(f"{folder} holds runs with other settings; see {record}. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    record.write_text(text)


def trained(bundle: str, variant: str, folder: Path, **options: Any) -> Path:
    """The best weights of the run in `folder`, which is started, continued or, if it has finished, left alone."""
    receipt = folder / "finished.json"
    if not receipt.exists():
        started = time.process_time()
        _run(bundle, "train", variant, output_dir=str(folder), resume=True, **options)
        receipt.write_text(json.dumps({"cpu_minutes_since_last_start": (time.process_time() - started) / 60}))
    return folder / "best.pt"


def scored(bundle: str, variant: str, folder: Path, **options: Any) -> list[Row]:
    """The rows of the evaluation in `folder`, which is run unless it is there."""
    if not (folder / "cases.csv").exists():
        _run(bundle, "evaluate", variant, output_dir=str(folder), **options)
    with (folder / "cases.csv").open(encoding="utf-8") as file:
        return [
            {key: text if key in _LABELS else float(text) for key, text in row.items()} for row in csv.DictReader(file)
        ]


def _run(bundle: str, job: str, variant: str, **options: Any) -> None:
    configs = BUNDLES / bundle / "configs"
    files = [str(configs / f"{job}.json"), str(configs / "variants" / f"{variant}.json")]
    monai.bundle.run(config_file=files, **{name: value for name, value in options.items() if value is not None})
