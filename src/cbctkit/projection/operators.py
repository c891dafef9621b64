"""Two `torch.library` operators, each the transpose, and so the gradient, of the other.

Data is (batch, channels, ...) and `tables` is a CPU tensor (batch, views, 3, n) from `tables.py`. `model` is
"joseph", "parallelproj" or "voxel_driven".
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch


def _allocate(data: torch.Tensor, tables: torch.Tensor, shape: Sequence[int], model: str) -> torch.Tensor:
    return data.new_zeros((*data.shape[:2], *shape))


def _apply(transpose: bool, data: torch.Tensor, tables: torch.Tensor, shape: Sequence[int], model: str) -> torch.Tensor:
    device = data.device
    if model == "parallelproj":
        from cbctkit.projection import parallelproj

        kernel, data = parallelproj.joseph, data.cpu()
    elif data.is_cuda:
        from cbctkit.projection import cuda

        kernel = getattr(cuda, model)
    else:
        from cbctkit.projection import cpu

        kernel, data = getattr(cpu, model), data.cpu()
    data, result = data.detach().contiguous(), _allocate(data, tables, shape, model)
    volumes, projections = (result, data) if transpose else (data, result)
    with torch.cuda.device_of(data):
        for volume, table, stack in zip(volumes, tables.contiguous().numpy(), projections, strict=True):
            kernel(volume, table, stack, transpose=transpose)
    return result.to(device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    data, tables, _, model = inputs
    ctx.arguments = tables, data.shape[2:], model


def _backward(opposite: str, ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return getattr(torch.ops.cbctkit, opposite)(gradient, *ctx.arguments), None, None, None


# `torch.library.custom_op` would do the same, but its first call spends a second importing the compiler.
_library = torch.library.Library("cbctkit", "DEF")
for _name, _opposite in ("to_detector", "to_volume"), ("to_volume", "to_detector"):
    _library.define(f"{_name}(Tensor data, Tensor tables, SymInt[] shape, str model) -> Tensor")
    _library.impl(_name, partial(_apply, _name == "to_volume"), "CompositeExplicitAutograd")
    torch.library.register_fake(f"cbctkit::{_name}", _allocate, lib=_library)
    torch.library.register_autograd(
        f"cbctkit::{_name}", partial(_backward, _opposite), setup_context=_remember, lib=_library
    )

to_detector, to_volume = torch.ops.cbctkit.to_detector, torch.ops.cbctkit.to_volume
