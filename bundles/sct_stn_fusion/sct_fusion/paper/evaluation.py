"""The paper's scores, SynthRAD's, and the registration error."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from cbctkit.geometry import Alignment, Grid
from cbctkit.geometry.sampling import world_to_sampler
from cbctkit.metrics import synthrad_scores
from cbctkit.workflows import select_device
from cbctkit.workflows.evaluation import Evaluation
from cbctkit.workflows.runs import Row
from sct_fusion.paper.losses import PaperLoss
from sct_fusion.paper.protocol import Protocol, Subject
from sct_fusion.paper.sampling import to_hu, to_units

PAPER_SCORES = {"mae": "MAE (standard deviations)", "one_minus_ssim": "1 - SSIM", "perceptual": "Perceptual"}


def make_evaluation(
    network: Any, protocol: Protocol, loss: PaperLoss, *, part: str = "test", device: str | None = None, **options: Any
) -> Evaluation:
    """Scores `network` on one `part` of the protocol's split; `options` go to `Evaluation`."""
    if protocol.dataset_dir is None:
        print("No --dataset_dir was given, so the built-in phantoms are used.")
    chosen, subjects = select_device(device), protocol.subjects(part)
    scorer = Scorer(network.to(chosen).eval(), protocol, loss.to(chosen), chosen)

    def figures(rows: list[Row], folder: Path) -> None:
        scorer.example_figure(subjects[:4]).savefig(folder / "examples.png")
        scores_figure(rows).savefig(folder / "scores.png")

    return Evaluation(cases=subjects, score=scorer, figures=figures, **options)


@dataclass(frozen=True)
class Scorer:
    network: Any
    protocol: Protocol
    loss: PaperLoss
    device: torch.device

    def __call__(self, subject: Subject) -> list[Row]:
        sample = self.predict(subject)
        target, mask = sample["target"], sample["mask"]
        mean, deviation = target.mean(), target.std()
        terms = self.loss.terms(*(((image - mean) / deviation)[None] for image in (sample["sct"], target)))
        in_body = synthrad_scores(sample["sct"][0], target[0], mask[0])
        labels = {"method": self.network.variant, "views": str(subject.views or "measured")}
        return [
            {"case": subject.name, **labels, "alpha_a": f"{self.protocol.alpha_a:g}"}
            | {name: float(term) for name, term in terms.items()}
            | {"mae_hu": in_body["mae"], "psnr": in_body["psnr"], "ssim": in_body["ssim"]}
            | {"registration_mm": np.nan if self.network.variant == "paper_base" else registration_error_mm(sample)}
        ]

    @torch.no_grad()
    def predict(self, subject: Subject) -> dict[str, Any]:
        """The protocol's sample, with the "sct" in HU and the transformer's "estimate" if there is one."""
        sample = self.protocol.sample(subject, device=self.device)
        outputs = self.network(to_units(sample["cbct"])[None], to_units(sample["ct"])[None])
        return sample | {"sct": to_hu(outputs["sct"][0]), "estimate": outputs.get("affine", torch.eye(3, 4)[None])[0]}

    def example_figure(self, subjects: Sequence[Subject]) -> Figure:
        titles = {"cbct": "CBCT", "ct": "Planning CT", "sct": self.network.variant, "target": "Target"}
        figure = Figure(figsize=(10, 2.5 * len(subjects)), layout="constrained")
        for subject, axes in zip(subjects, figure.subplots(len(subjects), 4, squeeze=False), strict=True):
            sample = self.predict(subject)
            for axis, (key, title) in zip(axes, titles.items(), strict=True):
                image = sample[key][0, ..., sample[key].shape[-1] // 2].flip(0).T.cpu()
                axis.imshow(image, "gray", vmin=-600, vmax=600, origin="lower")
                axis.set(title=title, xticks=[], yticks=[])
            axes[0].set_ylabel(f"{subject.views} views" if subject.views else "measured")
        return figure


def registration_error_mm(sample: dict[str, Any]) -> float:
    """Mean distance, over the mask, between where the true and the estimated map send a CBCT point."""
    grid = Grid(sample["mask"].shape[1:], sample["affine"].numpy())
    to_sampler = world_to_sampler(grid)
    estimate = np.linalg.inv(to_sampler) @ np.vstack([sample["estimate"].cpu().numpy(), [0, 0, 0, 1]]) @ to_sampler
    points = grid.points()[sample["mask"][0].cpu() > 0.5]
    return float((Alignment(estimate)(points) - Alignment(sample["alignment"].numpy())(points)).norm(dim=1).mean())


def scores_figure(rows: Sequence[Row]) -> Figure:
    """Each of the paper's scores against the misalignment: a row of panels for each number of views."""
    levels = list(dict.fromkeys(row["views"] for row in rows))
    figure = Figure(figsize=(11, 3 * len(levels)), layout="constrained")
    for views, axes in zip(levels, figure.subplots(len(levels), 3, squeeze=False), strict=True):
        for axis, (score, title) in zip(axes, PAPER_SCORES.items(), strict=True):
            for method in dict.fromkeys(row["method"] for row in rows):
                own = [row for row in rows if (row["views"], row["method"]) == (views, method)]
                alphas, values = (np.array([float(row[key]) for row in own]) for key in ("alpha_a", score))
                means = [values[alphas == alpha].mean() for alpha in np.unique(alphas)]
                (line,) = axis.plot(np.unique(alphas), means, "o-", label=method)
                axis.plot(alphas, values, ".", color=line.get_color(), alpha=0.3)
                if method == "paper_base":  # it never sees the planning CT
                    axis.axhline(values.mean(), color=line.get_color())
            axis.set(xlabel="alpha_a", ylabel=title, title=f"Views: {views}")
    figure.axes[0].legend()
    return figure
