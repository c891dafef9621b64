"""Train and score every model of Tschuchnig et al. over the paper's grid. Run it again to continue."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reproduce_runs import claim, scored, trained

from cbctkit.workflows.evaluation import markdown_table, summarize
from cbctkit.workflows.runs import Row, write_csv
from sct_fusion.paper.evaluation import scores_figure
from sct_fusion.paper.protocol import Protocol

BUNDLE = "sct_stn_fusion"
# Each entry of "views" is one model; a list in it is one model for several quality levels.
SCALES: dict[str, dict[str, Any]] = {
    "full": {
        "seeds": [0, 1, 2, 3],
        "views": [32, 64, 128, 256],
        "alphas": [1, 0.5, 0.25, 0.125, 0],
        "data": {},
        "training": {},
    },
    "small": {
        "seeds": [0],
        "views": [[32, 128]],
        "alphas": [0.25, 1, 0],
        "data": {"voxel_mm": 4, "crop": [40, 32, 16]},
        "training": {
            "epochs": 10,
            "repeats": 6,
            "accumulation": 1,
            "learning_rate": 5e-4,
            "schedule": "cosine",
            "slice_step": 4,
        },
    },
    "smoke": {
        "seeds": [0],
        "views": [16],
        "alphas": [0.25],
        "data": {"voxel_mm": 12, "crop": [16, 16, 8]},
        "training": {"epochs": 1},
    },
}


def settings(scale: dict[str, Any], dataset_dir: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each variant with its options. Measured CBCTs have one quality, and the base model never sees the CT."""
    is_measured = all(each.views is None for each in Protocol(dataset_dir=dataset_dir).subjects("all"))
    for seed, views in itertools.product(scale["seeds"], scale["views"][:1] if is_measured else scale["views"]):
        shared = scale["data"] | {"dataset_dir": dataset_dir, "seed": seed, "views": views}
        for alpha_a, variant in itertools.product(scale["alphas"], ("paper_mm_stn", "paper_mm", "ct_only")):
            yield variant, shared | {"alpha_a": alpha_a}
        yield "paper_base", shared | {"alpha_a": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/fusion-paper"))
    parser.add_argument("--scale", choices=SCALES, default="full")
    parser.add_argument("--dataset-dir", help="a data set in a layout of docs/papers.md; by default built-in phantoms")
    parser.add_argument("--test-dir", help="score all cases of this folder, in place of the split's test part")
    parser.add_argument("--vgg-weights", help="VGG16's ImageNet weights; by default from Hugging Face")
    arguments = parser.parse_args()
    scale = SCALES[arguments.scale]
    claim(arguments.out, vars(arguments) | scale | {"out": None})

    rows: list[Row] = []
    for variant, options in settings(scale, arguments.dataset_dir):
        views = str(options["views"]).strip("[]").replace(", ", "+")
        folder = arguments.out / f"seed{options['seed']}-views{views}-alpha{options['alpha_a']}-{variant}"
        options["vgg_weights"] = arguments.vgg_weights
        if variant != "ct_only":
            options["weights"] = str(trained(BUNDLE, variant, folder, **options, **scale["training"]))
        if arguments.test_dir:
            options |= {"dataset_dir": arguments.test_dir, "part": "all"}
        rows += scored(BUNDLE, variant, folder / "test", **options)
    rows.sort(key=lambda row: (str(row["views"]).zfill(8), row["method"], -float(row["alpha_a"])))
    table = markdown_table(summarize(rows))
    write_csv(rows, arguments.out / "cases.csv")
    scores_figure(rows).savefig(arguments.out / "scores.png")
    (arguments.out / "table.md").write_text(table, encoding="utf-8")
    print(table)


if __name__ == "__main__":
    main()
