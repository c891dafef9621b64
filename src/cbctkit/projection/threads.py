"""Runs work that releases the GIL on as many threads as PyTorch uses.

After each of its operations, PyTorch's OpenMP threads spin for a while, and would take cores from any other pool. So
where OpenMP can be reached, those very threads do the work.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def share(work: Callable[[int, int], None], count: int, size: int) -> None:
    """Runs `work(start, stop)` over `count` items, in pieces of `size`."""
    starts, threads = iter(range(0, count, size)), min(torch.get_num_threads(), -(-count // size))
    errors: list[BaseException] = []

    def take_pieces(_: object = None) -> None:
        try:
            while not errors and (start := next(starts, None)) is not None:
                work(start, min(start + size, count))
        except BaseException as error:  # it cannot pass through C
            errors.append(error)

    if threads <= 1:
        take_pieces()
    elif _openmp_parallel:
        _openmp_parallel(_TASK(take_pieces), None, torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(take_pieces, range(threads)))
    if errors:
        raise errors[0]
