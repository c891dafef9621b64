"""Guards that every reader passes before it allocates or decodes."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cbctkit.errors import InputError

DEFAULT_MAX_GIB = 8.0
MAX_FILES = 100_000
MAX_TEXT_BYTES = 64 * 2**20
MAX_DEFLATE_RATIO = 1032  # no deflate stream expands more


def require_bytes(count: float, what: str) -> None:
    """Refuse more than `CBCTKIT_MAX_GIB` GiB."""
    limit_gib = float(os.environ.get("CBCTKIT_MAX_GIB", DEFAULT_MAX_GIB))
    if count > limit_gib * 2**30:
        raise InputError(
            f"{what} would take {count / 2**30:.3g} GiB, past the limit of {limit_gib:g} GiB. "
            "If that size is right, raise the environment variable CBCTKIT_MAX_GIB."
        )


def require_shape(shape: Iterable[float], path: Path | str) -> None:
    """Refuse an array that is empty, or past the limit as float32."""
    counts = [int(count) for count in shape]
    if min(counts, default=0) < 1:
        raise InputError(f"{path} holds no image: its shape is {tuple(counts)}.")
    require_bytes(4 * math.prod(counts), f"The {' × '.join(map(str, counts))} values of {path}")


def existing(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    return path


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB for a text file.")
    return path.read_text(encoding="utf-8-sig", errors="replace")


@contextmanager
def reading(path: Path | str, kind: str) -> Iterator[None]:
    """Turn whatever a parser raises on a damaged file into one line that names the file."""
    try:
        yield
    except (InputError, MemoryError, ImportError):
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1].strip().rstrip(".")
        raise InputError(
            f"Cannot read {path} as {kind}: {cause}. Check that the file is complete and well formed."
        ) from error
