"""Scores of many cases, as a per-case table and a summary."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbctkit.errors import InputError
from cbctkit.io import output_folder
from cbctkit.progress import shown_by, track
from cbctkit.workflows.devices import gathered, rank, shard
from cbctkit.workflows.display import bars
from cbctkit.workflows.runs import Row, run_folder, write_csv


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Calls `score(case)` for each of `cases`, and writes cases.csv, summary.csv and summary.md.

    `score` gives rows. A row's text values are labels, such as "case", "setting" and "method"; its numbers are scores.
    The summary has one line for each combination of the labels other than "case". `figures(rows, folder)` may add
    files. Under `torchrun` the processes share the cases.
    """

    cases: Sequence[Any]
    score: Callable[[Any], Iterable[Row]]
    figures: Callable[[list[Row], Path], object] | None = None
    output_dir: str | PathLike[str] | None = None
    overwrite: bool = False

    def run(self) -> list[Row]:
        if len(self.cases) == 0:
            raise InputError("There are no cases to evaluate. Check --dataset_dir.")
        products = () if self.overwrite else ("cases.csv", "summary.csv", "summary.md")
        folder = run_folder(self.output_dir, "evaluation", products, "pass --overwrite True")
        with torch.no_grad(), shown_by(bars):
            own = [(index, list(self.score(self.cases[index]))) for index in track(shard(self.cases), "Evaluating")]
        rows = [row for _, rows in sorted(gathered(own), key=lambda pair: pair[0]) for row in rows]
        if rank() == 0:
            self._write(rows, folder)
        return rows

    def _write(self, rows: list[Row], folder: Path) -> None:
        summary = summarize(rows)
        table = markdown_table(summary)
        with output_folder(folder, overwrite=self.overwrite) as staging:
            write_csv(rows, staging / "cases.csv")
            write_csv(summary, staging / "summary.csv")
            (staging / "summary.md").write_text(table, encoding="utf-8")
            if self.figures:
                self.figures(rows, staging)
        print(f"{table}\nWrote {folder}")


def summarize(rows: Iterable[Row]) -> list[Row]:
    """For each combination of labels: the count of cases, and each score's mean and `_std`. NaN means not scored."""
    groups: dict[tuple[tuple[str, str], ...], list[Row]] = defaultdict(list)
    for row in rows:
        groups[tuple((key, value) for key, value in row.items() if isinstance(value, str) and key != "case")].append(
            row
        )
    return [{**dict(labels), "cases": len(group), **_statistics(group)} for labels, group in groups.items()]


def markdown_table(summary: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(key for row in summary for key in row if not key.endswith("_std")))
    lines = [columns, ["---"] * len(columns), *([_cell(row, key) for key in columns] for row in summary)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _statistics(rows: Sequence[Row]) -> dict[str, float]:
    scores = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            if key != "case" and not isinstance(value, str) and not np.isnan(value):
                scores[key].append(value)
    statistics: dict[str, float] = {}
    for key, values in scores.items():
        statistics |= {key: float(np.mean(values)), f"{key}_std": float(np.std(values))}
    return statistics


def _cell(row: Row, key: str) -> str:
    return f"{row[key]:.4g} ± {row[f'{key}_std']:.2g}" if f"{key}_std" in row else str(row.get(key, ""))
