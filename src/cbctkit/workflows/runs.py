"""The folder of a training or evaluation run, and the tables in it."""

import csv
import time
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from cbctkit.errors import InputError
from cbctkit.io import csv_text
from cbctkit.workflows.devices import gathered

Row = Mapping[str, str | float]


def run_folder(output_dir: str | PathLike[str] | None, job: str, products: Sequence[str], remedy: str) -> Path:
    """`output_dir`, or else a new dated folder in runs/. It is refused if it holds any of `products`."""
    folder = Path("runs", time.strftime(f"{job}-%Y%m%d-%H%M%S")) if output_dir is None else Path(str(output_dir))
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder as --output_dir.")
    folder, taken = gathered([(folder, [name for name in products if (folder / name).exists()])])[0]
    if taken:
        raise InputError(f"{folder} already holds {taken[0]}. Choose another --output_dir, or {remedy}.")
    return folder


def write_csv(rows: Sequence[Row], path: Path) -> None:
    """One column for each key that any row has. Text that a spreadsheet would run as a formula stays text."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(
            {key: csv_text(value) if isinstance(value, str) else value for key, value in row.items()} for row in rows
        )
