"""What a training run tells: a progress bar, a line and a row of history.csv per epoch, and TensorBoard curves."""

from pathlib import Path

from monai.utils import optional_import

from cbctkit.workflows.display import draw_bar, say
from cbctkit.workflows.runs import write_csv


class History:
    """`rows` has one entry for each finished epoch. TensorBoard is written where it is installed."""

    def __init__(self, folder: Path, rows: list[dict[str, float]]) -> None:
        self.folder, self.rows = folder, rows
        writer, has_tensorboard = optional_import("torch.utils.tensorboard", name="SummaryWriter")
        self._tensorboard = writer(str(folder / "tensorboard")) if has_tensorboard else None

    def step(self, step: int, progress: float, scalars: dict[str, float]) -> None:
        self._plot(step, scalars)
        draw_bar(progress, f"loss {scalars['loss']:.4g}")

    def epoch(self, row: dict[str, float]) -> None:
        self.rows.append(row)
        self._plot(int(row["step"]), {key: value for key, value in row.items() if key.startswith("val_")})
        write_csv(self.rows, self.folder / "history.csv")
        say("  ".join(f"{key} {value:.5g}" for key, value in row.items()))

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()

    def _plot(self, step: int, scalars: dict[str, float]) -> None:
        if self._tensorboard:
            for key, value in scalars.items():
                self._tensorboard.add_scalar(key, value, step)
