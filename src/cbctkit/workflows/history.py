"""What a training run tells: a progress bar, a line and a row of history.csv per epoch, and TensorBoard curves."""

import sys
from pathlib import Path

from monai.utils import optional_import

from cbctkit.workflows.runs import write_csv

_BAR_WIDTH = 30


class History:
    """`rows` has one entry for each finished epoch. TensorBoard is written where it is installed."""

    def __init__(self, folder: Path, rows: list[dict[str, float]]) -> None:
        self.folder, self.rows = folder, rows
        writer, has_tensorboard = optional_import("torch.utils.tensorboard", name="SummaryWriter")
        self._tensorboard = writer(str(folder / "tensorboard")) if has_tensorboard else None

    def step(self, step: int, progress: float, scalars: dict[str, float]) -> None:
        self._plot(step, scalars)
        if sys.stderr.isatty():
            bar = "━" * round(_BAR_WIDTH * progress)
            print(f"\r{bar:·<{_BAR_WIDTH}} {progress:4.0%} loss {scalars['loss']:.4g}\x1b[K", end="", file=sys.stderr)

    def epoch(self, row: dict[str, float]) -> None:
        self.rows.append(row)
        self._plot(int(row["step"]), {key: value for key, value in row.items() if key.startswith("val_")})
        write_csv(self.rows, self.folder / "history.csv")
        line = "  ".join(f"{key} {value:.5g}" for key, value in row.items())
        print(f"\r\x1b[K{line}" if sys.stderr.isatty() else line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()

    def _plot(self, step: int, scalars: dict[str, float]) -> None:
        if self._tensorboard:
            for key, value in scalars.items():
                self._tensorboard.add_scalar(key, value, step)
