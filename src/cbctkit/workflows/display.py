"""Progress and messages on standard error. Bars are drawn only on a terminal."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

_BAR_WIDTH = 30
_CLEAR_LINE = "\r\x1b[K"


def draw_bar(progress: float, text: str) -> None:
    if sys.stderr.isatty():
        bar = "━" * round(_BAR_WIDTH * progress)
        print(f"{_CLEAR_LINE}{bar:·<{_BAR_WIDTH}} {progress:4.0%} {text}", end="", file=sys.stderr, flush=True)


def say(line: str) -> None:
    """Print `line` in place of the bar."""
    print(f"{_CLEAR_LINE}{line}" if sys.stderr.isatty() else line, file=sys.stderr, flush=True)


def bars(steps: Sequence[Any], description: str) -> Iterator[Any]:
    """A display for `cbctkit.progress.shown_by`."""
    try:
        for index, step in enumerate(steps):
            draw_bar(index / len(steps), description)
            yield step
    finally:
        if sys.stderr.isatty():
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
