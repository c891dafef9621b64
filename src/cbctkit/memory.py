"""How much memory there is, and keeping what is freed at hand while a job runs.

glibc returns each large array to the system, so the next one faults in page by page. On the CPU that costs a network
as much as its arithmetic.
"""

import ctypes
import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cbctkit.errors import InputError

BUDGET_VARIABLE = "CBCTKIT_MEMORY_GB"
_USUAL_SHARE = 0.8
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # glibc's names for `mallopt`
_KEEPING = {_TRIM_THRESHOLD: 2**30, _TOP_PAD: 2**29, _MMAP_THRESHOLD: 2**25}
_USUAL = {_TRIM_THRESHOLD: 2**26, _TOP_PAD: 2**17}  # where glibc's own tuning ends up


def installed_bytes(device: torch.device) -> float:
    """The memory of a GPU or of the machine; infinite where the system does not tell."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def budget_bytes(device: torch.device) -> float:
    """What a reconstruction may take: `BUDGET_VARIABLE`, or else most of the device's memory."""
    text = os.environ.get(BUDGET_VARIABLE)
    if not text:
        return _USUAL_SHARE * installed_bytes(device)
    if not (re.fullmatch(r"\d*\.?\d+", text) and float(text) > 0):
        raise InputError(f"{BUDGET_VARIABLE} must be a positive number of gigabytes, such as 7.5, but is {text!r}.")
    return 1e9 * float(text)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """A context or a decorator. It holds about 1 GB more than is in use, and gives that back at the end."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
