"""Makes `python -m monai.bundle run` refuse what it would silently ignore, and report bad input in one line."""

import difflib
import inspect
import re
import sys
from collections.abc import Mapping
from types import TracebackType

import torch
from monai.bundle import DEFAULT_MLFLOW_SETTINGS, ConfigParser, ConfigWorkflow

import cbctkit
from cbctkit.errors import InputError, require_choice

_TRACKING_IDS = {*DEFAULT_MLFLOW_SETTINGS["configs"], "save_execute_config"}  # type: ignore[misc]


def check_command(job: str, seed: int | None = None) -> None:
    """The `initialize` step of a config whose run id is `job`. `seed` fixes a new network's weights.

    MONAI tells a config neither its run id nor which options were overridden, so they are read from the callers.
    A stray argument replaces the id `initialize`, so `run` refers to that step too.
    """
    if getattr(sys.modules["__main__"], "__package__", None) == "monai.bundle":  # not in the user's own program
        sys.excepthook = _report_in_one_line
    callers = {caller.function: caller.frame.f_locals for caller in reversed(inspect.stack(0))}
    workflow = callers.get("_run_expr", {}).get("self")
    if isinstance(workflow, ConfigWorkflow):
        for stray in {workflow.init_id, workflow.final_id} - {"initialize", "finalize"}:
            raise InputError(f"Unexpected argument {stray!r}. Each value needs an option, such as --output_dir VALUE.")
        require_choice("run id", workflow.run_id, (job, "run"))
        _check_library(workflow.parser.get("_meta_#version", cbctkit.__version__))
        if "create_workflow" in callers:
            files = callers["create_workflow"]["config_file"]
            declared = ConfigParser.load_config_files(files)
            if not isinstance(files, str) and len(files) > 1:
                _check_overlays(declared, ConfigParser.load_config_file(files[0]))
            _check_options(workflow.parser.get(), declared)
    if seed is not None:
        torch.manual_seed(seed)


def _check_library(bundle_version: str) -> None:
    if bundle_version != cbctkit.__version__:
        raise InputError(
            f"This bundle is version {bundle_version}, but cbctkit {cbctkit.__version__} was imported from "
            f"{cbctkit.__path__[0]}. Use bundles of one version in a process."
        )


def _check_overlays(merged: Mapping[str, object], base: Mapping[str, object]) -> None:
    """A new key that nothing refers to, and that is nearly an old one, is a slip."""
    for name in merged:
        closest = difflib.get_close_matches(name, base, n=1, cutoff=0.8)
        if name not in base and closest and not re.search(rf"[@%]{re.escape(name)}\b", str(merged)):
            raise InputError(f"An overlay sets {name!r}, which nothing uses. Did you mean {closest[0]!r}?")


def _check_options(given: Mapping[str, object], declared: Mapping[str, object]) -> None:
    for name in given:
        if name not in declared and name not in _TRACKING_IDS and name != "_meta_":
            closest = difflib.get_close_matches(name, declared, n=1)
            hint = f"Did you mean --{closest[0]}?" if closest else "The options are the config's top-level keys."
            raise InputError(f"Unknown option --{name}. {hint}")
    for name, value in declared.items():
        if isinstance(value, bool) and not isinstance(given[name], bool):
            raise InputError(f"--{name} takes True or False, but got {given[name]!r}.")
        if isinstance(value, int | float) and isinstance(given[name], str) and str(given[name])[:1] not in ("$", "@"):
            raise InputError(f"--{name} takes a number, but got {given[name]!r}.")


def _report_in_one_line(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """MONAI wraps an error once for each config item that it passes through."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, InputError | OSError):
        cause = cause.__cause__
    if cause is None:
        sys.__excepthook__(kind, error, traceback)
    else:
        print(f"Error: {cause}", file=sys.stderr)
