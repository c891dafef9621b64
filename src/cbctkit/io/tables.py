"""Tables of numbers, as programs, spreadsheets and people write them."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cbctkit.errors import InputError
from cbctkit.io.limits import read_text, reading

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True, eq=False)
class Table:
    """`values` is (rows, columns). `header` is the last line of as many names above them, in lower case, if any."""

    values: np.ndarray
    header: list[str] | None = None


def read_table(path: Path) -> Table:
    """Cells are separated by semicolons, tabs, commas or spaces. With any but commas, a comma is the decimal mark.

    Titles above the numbers, empty lines and `#` comments are skipped. Other text below the first row is an error.
    """
    with reading(path, "a table"):
        lines = [line.partition("#")[0] for line in read_text(path).replace("\u2212", "-").splitlines()]
        separator = _separator(lines)
        rows: list[list[float]] = []
        titles = [_cells(line.lstrip("# "), separator) for line in read_text(path).splitlines()[:1] if line[:1] == "#"]
        for number, line in enumerate(lines, start=1):
            cells = _cells(line, separator)
            words = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
            if not cells or (words and not rows and len(words) * 2 >= len(cells)):
                titles.append(cells)
            elif words:
                raise InputError(f"Line {number} of {path} holds {words[0]!r} where a number belongs. Correct it.")
            elif rows and len(cells) != len(rows[0]):
                raise InputError(f"Line {number} of {path} has {len(cells)} numbers, but earlier ones {len(rows[0])}.")
            else:
                rows.append([float(cell.replace(",", ".")) for cell in cells])
    if not rows:
        raise InputError(f"{path} holds no row of numbers. Save it as UTF-8 text, with one row for each view.")
    headers = [[name.lower() for name in cells] for cells in titles if 0 <= len(rows[0]) - len(cells) <= 1]
    return Table(np.array(rows), headers[-1] if headers else None)


def _separator(lines: list[str]) -> str:
    """The one that splits the last lines of digits into the most numbers."""
    sample = [line for line in lines if re.search(r"\d", line)][-5:]

    def score(separator: str) -> int:
        rows = [_cells(line, separator) for line in sample]
        return sum(len(cells) * (-1 + 2 * all(map(_NUMBER.fullmatch, cells))) for cells in rows if len(cells) > 1)

    return max(";\t,| ", key=score)


def _cells(line: str, separator: str) -> list[str]:
    line = re.sub(r"[\[\]]", " ", line)
    cells = line.split() if separator == " " else next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    while cells and not cells[0]:
        cells.pop(0)
    return cells
