"""The device of this process, and its place among the processes that `torchrun` started."""

import atexit
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from cbctkit.errors import InputError


def select_device(name: str | torch.device | None = None) -> torch.device:
    """The device called `name`; by default CUDA where there is one. Under `torchrun`, each process gets its own GPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"Unknown device {name!r}. Choose cpu, cuda or cuda:N.")
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise InputError(f"There is no cuda:{index}: PyTorch sees {torch.cuda.device_count()} GPUs. Choose cpu.")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16; emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def fast_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def fast_precision(device: torch.device) -> torch.autocast:
    """A context in which layers compute in `fast_dtype`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def join_processes() -> None:
    """Join the other processes, if there are any: over gloo for CPU tensors and NCCL for CUDA tensors."""
    if world_size() > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(dist.destroy_process_group)


def shard[Item](items: Sequence[Item]) -> range:
    """The indices that are this process's share. Together the shares hold each index once."""
    return range(rank(), len(items), world_size())


def gathered[Item](items: list[Item]) -> list[Item]:
    """The items of all processes, in the order of their ranks."""
    if world_size() == 1:
        return items
    join_processes()
    shares: list[list[Item]] = [[] for _ in range(world_size())]
    dist.all_gather_object(shares, items)
    return [item for share in shares for item in share]
