"""Tables of numbers, as programs, spreadsheets and people write them."""

import csv
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cbctkit.errors import InputError
from cbctkit.io.limits import read_text, reading

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # but not a spreadsheet's #REF!


def read_table(path: Path, pick: Callable[[list[str]], list[int] | None]) -> np.ndarray:
    """Numbers (rows, columns), separated by semicolons, tabs, commas or spaces; a comma may also be the decimal mark.

    Each line of text above the numbers is shown to `pick`, which may answer with the columns to read.
    Empty lines and `#` comments are skipped. Other text among the numbers is an error.
    """
    with reading(path, "a table"):
        lines = [_COMMENT.split(line, maxsplit=1) for line in read_text(path).replace("\u2212", "-").splitlines()]
        separator = _separator([line[0] for line in lines])
        columns: list[int] | None = None
        rows: dict[int, list[str]] = {}
        for number, line in enumerate(lines, start=1):
            cells = _cells(line[0], separator)
            numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
            if not rows and 2 * numbers <= sum(map(bool, cells)):
                columns = pick(cells or _cells(line[-1], separator)) or columns
            elif cells:
                rows[number] = cells if columns is None else [[*cells, ""][min(n, len(cells))] for n in columns]
    if not rows:
        raise InputError(f"{path} holds no row of numbers. Save it as UTF-8 text, with one row for each view.")
    margin = min(next((n for n, cell in enumerate(cells) if cell), 0) for cells in rows.values())
    width = len(next(iter(rows.values())))
    for number, cells in rows.items():
        if words := [cell for cell in cells[margin:] if not _NUMBER.fullmatch(cell)]:
            raise InputError(f"Line {number} of {path} holds {words[0][:40]!r} where a number belongs. Correct it.")
        if len(cells) != width:
            raise InputError(f"Line {number} of {path} has {len(cells)} numbers, but the first row has {width}.")
    return np.array([[float(cell.replace(",", ".")) for cell in cells[margin:]] for cells in rows.values()])


def _separator(lines: list[str]) -> str:
    """The one that splits the last lines of digits into the most numbers."""
    sample = [line for line in lines if re.search(r"\d", line)][-5:]

    def score(separator: str) -> float:
        return sum(
            1 if _NUMBER.fullmatch(cell) else -0.5 for line in sample for cell in _cells(line, separator) if cell
        )

    return max(";\t,| ", key=score)


def _cells(line: str, separator: str) -> list[str]:
    line = re.sub(r"[\[\]]", " ", line)
    cells = line.split() if separator == " " else next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
