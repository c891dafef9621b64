"""MSE, PSNR and SSIM of FBP and of each stage, with the paper's figures 3 and 4."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from cbctkit.metrics import mse, psnr, ssim
from cbctkit.solvers import fdk
from cbctkit.workflows import select_device
from cbctkit.workflows.evaluation import Evaluation
from cbctkit.workflows.runs import Row
from trajectory_recon.paper.network import Cascade
from trajectory_recon.paper.protocol import MATERIAL_PER_MM, Protocol, name_of

_DATA_RANGE = 2.0  # inner volumes are up to twice as dense as the main material


def make_evaluation(
    network: Cascade, protocol: Protocol, *, part: str = "test", device: str | None = None, **options: Any
) -> Evaluation:
    """Scores `network` on one `part` of the protocol's objects; `options` go to `Evaluation`."""
    if protocol.dataset_dir is None:
        print("No --dataset_dir was given, so built-in procedural objects are used.")
    chosen, sources = select_device(device), [source for source in protocol.sources(part) if source is not None]
    scorer = Scorer(network.to(chosen).eval(), protocol, chosen)

    def figures(rows: list[Row], folder: Path) -> None:
        scorer.example_figure(sources[:4]).savefig(folder / "examples.png")
        violin_figure(rows).savefig(folder / "violin.png")

    return Evaluation(cases=sources, score=scorer, figures=figures, **options)


@dataclass(frozen=True)
class Scorer:
    network: Cascade
    protocol: Protocol
    device: torch.device

    def __call__(self, source: Path | int) -> list[Row]:
        images = self.images(source)
        truth = images.pop("Reference")
        return [
            {
                "case": name_of(source),
                "method": method,
                "mse": mse(image, truth),
                "psnr": psnr(image, truth, data_range=_DATA_RANGE),
                "ssim": ssim(image, truth, data_range=_DATA_RANGE),
            }
            for method, image in images.items()
        ]

    def images(self, source: Path | int) -> dict[str, torch.Tensor]:
        """FBP, the stages and the reference, with the main material at 1."""
        scan, truth = self.protocol.scan(source, device=self.device)
        volumes = {"FBP": fdk(scan, truth.grid), **self.network.stages(scan, truth.grid), "Reference": truth}
        return {method: volume.data / MATERIAL_PER_MM for method, volume in volumes.items()}

    def example_figure(self, sources: Sequence[Path | int]) -> Figure:
        figure = Figure(figsize=(11, 2.3 * len(sources)), layout="constrained")
        for source, axes in zip(sources, figure.subplots(len(sources), 5, squeeze=False), strict=True):
            for axis, (method, image) in zip(axes, self.images(source).items(), strict=True):
                axis.imshow(image[len(image) // 2].T.cpu(), "gray", vmin=-0.1, vmax=_DATA_RANGE, origin="lower")
                axis.set(title=method, xticks=[], yticks=[])
        return figure


def violin_figure(rows: Sequence[Row]) -> Figure:
    methods = list(dict.fromkeys(str(row["method"]) for row in rows))
    figure = Figure(figsize=(11, 3.3), layout="constrained")
    for axis, score in zip(figure.subplots(1, 3), ("mse", "psnr", "ssim"), strict=True):
        axis.violinplot([[row[score] for row in rows if row["method"] == name] for name in methods], showmeans=True)
        axis.set(xticks=range(1, len(methods) + 1), xticklabels=methods, ylabel=score.upper())
    return figure
