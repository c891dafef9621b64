"""Writing that either finishes or leaves nothing."""

import glob
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from cbctkit.errors import InputError

COMPLETION_MARK = "result.json"


@contextmanager
def output_file(path: str | Path) -> Iterator[Path]:
    """A hidden path with the same suffixes, which replaces `path` when the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{''.join(path.suffixes[-2:])}")
    try:
        yield staged
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def output_folder(
    path: str | Path, *, overwrite: bool = False, names: Collection[str] = (), inputs: Collection[str | Path] = ()
) -> Iterator[Path]:
    """A hidden folder whose entries move into `path` when the block succeeds. Other entries of `path` stay.

    A new folder appears in one step. In an existing one `result.json` goes first and comes last, so it marks a whole
    result. `names` are the entries that the job may write: a clash is refused before the work starts, and `overwrite`
    also clears those of an earlier result that are not written again. `inputs` are never replaced.
    """
    path = Path(path).expanduser().resolve()
    if path.exists() and not path.is_dir():
        raise InputError(f"The output folder {path} is a file. Choose another name.")
    _require_free(path, names, overwrite, inputs)
    home, prefix = (path, ".partial-run-") if path.exists() else (path.parent, f".{path.name[:200]}.partial-run-")
    staged = home / f"{prefix}{uuid.uuid4().hex[:8]}"
    try:
        staged.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another output folder.") from error
    try:
        yield staged
        if path.exists():
            written = {entry.name for entry in staged.iterdir()}
            _require_free(path, written, overwrite, inputs)
            _merge(staged, path, written, names if overwrite and (path / COMPLETION_MARK).exists() else ())
        else:
            staged.rename(path)
        for leftover in home.glob(f"{glob.escape(prefix)}*"):  # of runs that were killed
            shutil.rmtree(leftover, ignore_errors=True)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def csv_text(value: object) -> object:
    """A CSV cell that a spreadsheet shows as it is: text that would start a formula gets a leading apostrophe."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _require_free(folder: Path, names: Collection[str], overwrite: bool, inputs: Collection[str | Path]) -> None:
    taken = sorted(name for name in names if (folder / name).exists())
    for name in taken:
        if any(Path(source).expanduser().resolve().is_relative_to(folder / name) for source in inputs):
            raise InputError(f"The result would replace the input {folder / name}. Choose another output folder.")
    if taken and not overwrite:
        raise InputError(f"{folder} already holds {', '.join(taken)}. Choose another folder, or pass --overwrite.")


def _merge(staged: Path, folder: Path, written: set[str], earlier: Collection[str]) -> None:
    replaced = staged / ".replaced"
    replaced.mkdir()
    for name in sorted({*written, *earlier}, key=lambda name: name != COMPLETION_MARK):
        if (folder / name).exists():
            (folder / name).rename(replaced / name)
    for name in sorted(written, key=lambda name: name == COMPLETION_MARK):
        (staged / name).rename(folder / name)
