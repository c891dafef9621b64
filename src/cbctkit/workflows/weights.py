"""Weights on disk: a bare state dict, loaded strictly and without running any of the file's code."""

import hashlib
import pickle
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from cbctkit.errors import InputError


def read_tensors(path: str | PathLike[str]) -> dict[str, Any]:
    """The dict that `torch.save` wrote to `path`."""
    if not Path(path).is_file():
        raise InputError(f"There are no weights at {path}. Give the path of a .pt file that training wrote.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError, OSError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged or holds more than tensors. Give a .pt file that training wrote.")
    return content


def write_tensors(content: dict[str, Any], path: Path) -> None:
    """Replace `path` in one step, so that a kill leaves the old file or the new one."""
    partial = path.with_suffix(".partial")
    torch.save(content, partial)
    partial.replace(path)


def load_weights[Network: torch.nn.Module](network: Network, weights: str | PathLike[str]) -> Network:
    """`network` in evaluation mode, with every tensor taken from the file `weights`, if it has any tensor."""
    if not network.state_dict():
        return network.eval()
    found, expected = read_tensors(str(weights)), network.state_dict()
    wrong = [name for name in expected if getattr(found.get(name), "shape", None) != expected[name].shape]
    wrong += [name for name in found if name not in expected]
    if wrong:
        raise InputError(
            f"The weights in {weights} do not fit {type(network).__name__}: {len(wrong)} tensors are missing, extra or "
            f"of another shape, such as {wrong[0]!r}. Use best.pt or last.pt, with the variant that trained it."
        )
    if not all(tensor.isfinite().all() for tensor in found.values()):
        raise InputError(f"The weights in {weights} hold NaN or infinity. Their training diverged.")
    network.load_state_dict(found)
    return network.eval()


def strictly_loaded[Network: torch.nn.Module](network: Network) -> Network:
    """`network`, made to refuse weights that do not fit even when a host loads them loosely."""
    network.register_load_state_dict_post_hook(_refuse_loose_fit)
    return network


def _refuse_loose_fit(network: torch.nn.Module, keys: Any) -> None:
    if wrong := keys.missing_keys + keys.unexpected_keys:
        raise InputError(f"The weights do not fit {type(network).__name__}: {wrong[0]!r} is missing or extra.")


def weights_hash(weights: str | PathLike[str]) -> str:
    return hashlib.sha256(Path(weights).read_bytes()).hexdigest()
