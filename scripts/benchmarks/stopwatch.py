"""Timing."""

import time
from collections.abc import Callable

import torch

Result = tuple[str, str, float, float]  # job, peer, the peer's seconds, ours


def seconds(job: Callable[[], object], repeats: int = 3) -> float:
    """The shortest wall time of `repeats` runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
