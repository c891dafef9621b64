"""The seconds that the stages of a job take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def timed(timings: dict[str, float], stage: str) -> Iterator[None]:
    """Store the block's wall time, with the GPU work that it queued, as `timings[stage]`."""
    start = time.perf_counter()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    timings[stage] = time.perf_counter() - start
