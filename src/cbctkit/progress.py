"""Progress of long loops. Silent unless a front end installs a display."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Display = Callable[[Sequence[Any], str], Iterable[Any]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def track[Step](steps: Sequence[Step], description: str) -> Iterable[Step]:
    """Iterate over `steps`, through the display if there is one."""
    display = _display.get()
    return steps if display is None else display(steps, description)


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    """Send the loops inside this block to `display(steps, description)`; `None` silences them."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
