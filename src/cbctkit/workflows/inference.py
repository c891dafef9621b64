"""A job on one case, or on a folder of cases."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from cbctkit.errors import InputError
from cbctkit.progress import shown_by
from cbctkit.workflows.devices import gathered, rank, shard
from cbctkit.workflows.display import bars, say
from cbctkit.workflows.jobs import Job

_DETACHED_DATA = (".raw", ".zraw")  # of .mhd and .nhdr headers


@dataclass(frozen=True, kw_only=True)
class Inference:
    """Runs `job` on `files`, or on each of the folders `cases`, where a file's role is its name.

    With `cases`, a file in `files` serves each case that has none of its own, and each result gets a subfolder.
    A bad case does not stop the others, finished ones are kept, and under `torchrun` the processes share them.
    """

    job: Job
    files: Mapping[str, str | Path | None]
    cases: Sequence[Path] = ()
    output_dir: str | Path

    def run(self) -> None:
        output_dir, first_role = Path(str(self.output_dir)), self.job.required_files[0]
        if self.cases and self.files.get(first_role) is not None:
            raise InputError(f"Both the {first_role} input and a folder of cases were given. Give one of them.")
        with shown_by(bars):
            if self.cases:
                self._run_cases(output_dir)
            elif rank() == 0:
                self._run_one(output_dir, self.files)

    def _run_one(self, output_dir: Path, files: Mapping[str, str | Path | None]) -> None:
        for warning in self.job.run(output_dir, **files).warnings:
            say(f"Warning: {warning}")
        print(f"Wrote {output_dir / self.job.products[0]} and {output_dir / 'report.html'}", flush=True)

    def _run_cases(self, output_dir: Path) -> None:
        recipe = self.job.recipe  # bad options fail once, and not in every case
        cases = [case for case in self.cases if not output_dir.resolve().is_relative_to(case) or self._files_in(case)]
        failed = []
        for case in (cases[index] for index in shard(cases)):
            try:
                files = {role: path for role, path in self.files.items() if path is not None} | self._files_in(case)
                if not self.job.overwrite and _is_finished(output_dir / case.name, recipe | {"inputs": sorted(files)}):
                    print(f"Kept {output_dir / case.name}", flush=True)
                else:
                    self._run_one(output_dir / case.name, files)
            except Exception as error:  # whatever stopped this case, the others go on
                known = isinstance(error, InputError | OSError | torch.OutOfMemoryError)
                say(f"Error in case {case.name}: {error if known else repr(error)}")
                failed.append(case.name)
        if failed := sorted(gathered(failed)):
            names = ", ".join(failed[:5]) + (", ..." if len(failed) > 5 else "")
            raise InputError(f"{len(failed)} of {len(cases)} cases failed ({names}). Mend them and run again.")

    def _files_in(self, case: Path) -> dict[str, Path]:
        found = {role: named(case, role) for role in self.job.required_files + self.job.optional_files}
        return {role: path for role, path in found.items() if path}


def find_cases(dataset_dir: str | Path | None, role: str) -> list[Path]:
    """The subfolders of `dataset_dir`, or the folder itself if it holds an entry called `role`."""
    if dataset_dir is None:
        return []
    folder = Path(str(dataset_dir)).expanduser().resolve()
    if not folder.is_dir():
        raise InputError(f"The folder of cases {dataset_dir} does not exist.")
    if named(folder, role):
        return [folder]
    cases = sorted(entry for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith("."))
    if not cases:
        raise InputError(f"{dataset_dir} holds no cases. Give each a subfolder with a file or folder called {role}.")
    return cases


def named(folder: Path, name: str) -> Path | None:
    """The file or folder in `folder` that is called `name`, with any suffix."""
    found = [entry for entry in folder.iterdir() if stem(entry) == name and entry.suffix not in _DETACHED_DATA]
    if len(found) > 1:
        raise InputError(f"{folder} holds {' and '.join(sorted(entry.name for entry in found))}. Keep one of them.")
    return found[0] if found else None


def stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _is_finished(folder: Path, recipe: Mapping[str, object]) -> bool:
    if not (folder / "result.json").exists():
        return False
    earlier = json.loads((folder / "result.json").read_text(encoding="utf-8"))
    if any(earlier.get(key) != value for key, value in recipe.items()):
        raise InputError(
            f"{folder} was made with other inputs, options or weights. Choose another folder, or pass --overwrite."
        )
    return True
