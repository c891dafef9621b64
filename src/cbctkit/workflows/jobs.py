"""From the files of one case to a folder of results. The command line and the bundle runner both call this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch

from cbctkit.errors import InputError, require_choice
from cbctkit.io import output_folder
from cbctkit.reports import Summary, write_report, write_result
from cbctkit.reports.page import plain
from cbctkit.workflows.devices import select_device
from cbctkit.workflows.weights import load_weights, weights_hash

Files = Mapping[str, Path]
SUMMARY_FILES = ("report.html", "result.json")


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """Options that hold for any number of cases. `network` is an architecture; it is filled from `weights`.

    By default both are the shipped ones. Nothing in the output folder is replaced without `overwrite`.
    """

    method: str = "learned"
    weights: str | Path | None = None
    network: torch.nn.Module | None = None
    device: str | torch.device | None = None
    overwrite: bool = False

    bundle_root: ClassVar[Path]
    methods: ClassVar[tuple[str, ...]]
    new_network: ClassVar[Callable[[], torch.nn.Module]]
    required_files: ClassVar[tuple[str, ...]]
    optional_files: ClassVar[tuple[str, ...]]
    products: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        require_choice("method", self.method, self.methods)

    def run(self, output_dir: str | Path, **files: str | Path | None) -> Summary:
        """Write the products, report.html and result.json, or else nothing."""
        given = {role: Path(str(path)) for role, path in files.items() if path is not None}
        for role in given:
            require_choice("input", role, self.required_files + self.optional_files)
        for role in self.required_files:
            if role not in given:
                raise InputError(f"The {role} input is missing. Give its path, or a folder of cases.")
        names = self.products + SUMMARY_FILES
        with output_folder(str(output_dir), overwrite=self.overwrite, names=names, inputs=[*given.values()]) as folder:
            summary = self.summarize(given, folder)
            write_report([summary], folder)
            write_result(summary.record(), folder)
        return summary

    def summarize(self, files: Files, folder: Path) -> Summary:
        """Write the products alone into `folder`."""
        device, recipe = self.selected_device, self.recipe  # bad options fail before any file is read
        summary = self._produce(files, folder)
        return replace(summary, inputs=sorted(files), settings=summary.settings | {"device": str(device)}, **recipe)

    @abstractmethod
    def _produce(self, files: Files, folder: Path) -> Summary: ...

    @cached_property
    def selected_device(self) -> torch.device:
        return select_device(self.device)

    @property
    def weights_file(self) -> Path:
        return self.bundle_root / "models" / "model.pt" if self.weights is None else Path(str(self.weights))

    @cached_property
    def trained_network(self) -> Any:
        if self.method != "learned":
            return None
        network = type(self).new_network() if self.network is None else self.network
        return load_weights(network, self.weights_file).to(self.selected_device)

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """What decides a case's result, other than its files."""
        shared = {option.name for option in fields(Job)}
        options = {option.name: getattr(self, option.name) for option in fields(self) if option.name not in shared}
        network = self.trained_network
        digest = weights_hash(self.weights_file) if network is not None and network.state_dict() else None
        return {"method": self.method, "weights_sha256": digest, "options": plain(options)}


def require_positive(**options: object) -> None:
    """Refuse options that are neither `None` nor a positive number."""
    for name, value in options.items():
        if value is not None and not (type(value) in (int, float) and 0 < value < float("inf")):  # type: ignore[operator]
            raise InputError(f"The option {name} must be a positive number, but is {value!r}.")
