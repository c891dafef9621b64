"""Training examples that take far longer to simulate than a step takes, and so serve many steps."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from cbctkit.memory import installed_bytes

_CPU_BYTES = 2e9
_GPU_SHARE = 0.35
_FEW_DRAWS = 8  # until then, draws come eight times as often


@dataclass(frozen=True)
class Draw:
    """One random case, to be simulated from any of `sources`."""

    sources: Sequence[Any]
    seed: int


@dataclass(frozen=True, eq=False)
class Example:
    """`layers` is (channels, i, j, k). `notes` stays on the CPU, so reading it never waits for a GPU."""

    layers: torch.Tensor
    notes: Any

    def patch(self, corner: np.ndarray, shape: Sequence[int]) -> torch.Tensor:
        """At most `shape` voxels, from `corner` or as near to it as they fit; mirrored and transposed at random."""
        corner = np.clip(corner, 0, np.maximum(np.subtract(self.layers.shape[1:], shape), 0))
        patch = self.layers[:, *map(slice, corner, corner + shape)]
        patch = patch.flip([axis for axis in (1, 2, 3) if np.random.rand() < 0.5])
        return patch.transpose(1, 2) if np.random.rand() < 0.5 else patch


Simulator = Callable[[Draw], list[Example]]


class Draws(Dataset):
    """`length` random draws from the sources in `data`."""

    def __init__(self, data: Sequence[Any], length: int) -> None:
        self.data, self.length = data, length

    def __len__(self) -> int:
        return self.length if len(self.data) else 0

    def __getitem__(self, index: int) -> Draw:
        return Draw(self.data, _random_seed())


class Pool:
    """The newest examples: 2 GB of them on the CPU, or a third of a GPU's memory.

    Without `workers`, one draw in `steps_per_draw` is simulated, and a run repeats exactly. With them, draws are
    simulated in that many processes as fast as they can be, and only the first step waits.
    """

    def __init__(self, steps_per_draw: int, workers: int) -> None:
        self.steps_per_draw, self.workers = steps_per_draw, workers
        self.examples: deque[Example] = deque()
        self.steps = self.draws = self._bytes = 0
        self._arriving: Future[list[Example]] | None = None

    def refresh(self, simulate: Simulator, draw: Draw, device: torch.device) -> None:
        """Called once in each step. Workers keep the first `simulate`, and share the tensors that it holds."""
        interval = self.steps_per_draw if self.draws >= _FEW_DRAWS else self.steps_per_draw // 8 + 1
        if not self.workers:
            if self.steps % interval == 0:
                self._add(_copied(simulate(draw), device), device)
        elif self._arriving is None or self._arriving.done():
            if self._arriving is None:
                self._arrivals, self._fetcher = _in_workers(simulate, draw, self.workers), ThreadPoolExecutor(1)
            self._add(self._arriving.result() if self._arriving else self._fetch(device), device)
            self._arriving = self._fetcher.submit(self._fetch, device)
        self.steps += 1

    def _fetch(self, device: torch.device) -> list[Example]:
        return _copied(next(self._arrivals), device)

    def _add(self, examples: list[Example], device: torch.device) -> None:
        self.examples.extend(examples)
        self.draws += 1
        self._bytes += sum(example.layers.nbytes for example in examples)
        room = _CPU_BYTES if device.type == "cpu" else _GPU_SHARE * installed_bytes(device)
        while self._bytes > room and len(self.examples) > 1:
            self._bytes -= self.examples.popleft().layers.nbytes


@dataclass(frozen=True)
class _Endless(IterableDataset):
    simulate: Simulator
    draw: Draw

    def __iter__(self) -> Iterator[list[Example]]:
        while True:
            yield self.simulate(replace(self.draw, seed=_random_seed()))


def _in_workers(simulate: Simulator, draw: Draw, workers: int) -> Iterator[list[Example]]:
    """The workers are spawned, because a forked one cannot use a GPU."""
    options: dict[str, Any] = {"multiprocessing_context": "spawn", "prefetch_factor": 1, "in_order": False}
    return iter(DataLoader(_Endless(simulate, draw), None, num_workers=workers, **options))


def _copied(examples: list[Example], device: torch.device) -> list[Example]:
    """A copy frees the memory that a worker shared."""
    return [replace(example, layers=example.layers.to(device, copy=True)) for example in examples]


def _random_seed() -> int:
    return int(np.random.randint(2**31 - 1))
