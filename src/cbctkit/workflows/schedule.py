"""How far a training run is, and what that means for its learning rate."""

import math
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from cbctkit.errors import InputError, require_choice

SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1.0,
}
_WARM_UP = 0.03


class Budget:
    """A run ends after `steps` or `max_minutes`, whichever comes first; the schedule stretches over that span."""

    def __init__(self, steps: int, max_minutes: float | None, schedule: str) -> None:
        require_choice("schedule", schedule, SCHEDULES)
        if max_minutes is not None and not (isinstance(max_minutes, int | float) and max_minutes > 0):
            raise InputError(f"--max_minutes must be a positive number, but is {max_minutes!r}.")
        self.steps, self.max_minutes, self.schedule = steps, max_minutes, schedule
        self.start()

    def start(self, minutes_spent: float = 0.0) -> None:
        self._started = time.monotonic() - 60 * minutes_spent

    @property
    def minutes(self) -> float:
        return (time.monotonic() - self._started) / 60

    def progress(self, step: int) -> float:
        """The share of the budget spent after `step` steps. All processes get the same answer."""
        if self.max_minutes is None:
            return step / self.steps
        minutes = torch.tensor(self.minutes, dtype=torch.float64)
        if dist.is_initialized():
            dist.all_reduce(minutes, dist.ReduceOp.MAX)
        return min(max(step / self.steps, minutes.item() / self.max_minutes), 1.0)

    def rate_factor(self, before: float, after: float) -> float:
        """The learning rate, over its peak, of a step that took the progress from `before` to `after`."""
        warm_up = 1.0 if self.schedule == "constant" else min(after / _WARM_UP, 1.0)
        return warm_up * SCHEDULES[self.schedule](before)
