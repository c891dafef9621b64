"""Train the cascade of Blum et al. and score FBP and each stage on held-out objects. Run it again to continue."""

import argparse
from pathlib import Path
from typing import Any

from reproduce_runs import claim, scored, trained

from cbctkit.workflows.evaluation import markdown_table, summarize

BUNDLE, VARIANT = "trajectory_cbct_recon", "paper_cascade"
SCALES: dict[str, dict[str, dict[str, Any]]] = {
    "full": {"data": {}, "training": {}},
    "small": {
        "data": {"size": 32, "views": 32},
        "training": {"epochs": 7, "objects_per_epoch": 400, "learning_rate": 2e-3, "schedule": "cosine"},
    },
    "smoke": {"data": {"size": 16, "views": 16}, "training": {"epochs": 1, "objects_per_epoch": 4}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/reconstruction-paper"))
    parser.add_argument("--scale", choices=SCALES, default="full")
    parser.add_argument("--dataset-dir", help="meshes to split, such as Objaverse; by default procedural objects")
    parser.add_argument("--test-dir", help="further meshes, all of which are scored")
    arguments = parser.parse_args()
    scale = SCALES[arguments.scale]
    data = scale["data"] | {"dataset_dir": arguments.dataset_dir}
    claim(arguments.out, vars(arguments) | scale | {"out": None})

    weights = str(trained(BUNDLE, VARIANT, arguments.out / "training", **data, **scale["training"]))
    tests = {"test split": data}
    if arguments.test_dir:
        tests["test folder"] = data | {"dataset_dir": arguments.test_dir, "part": "all"}
    rows = [
        {"objects": name, **row}
        for name, options in tests.items()
        for row in scored(BUNDLE, VARIANT, arguments.out / name.replace(" ", "_"), weights=weights, **options)
    ]
    table = markdown_table(summarize(rows))
    (arguments.out / "table.md").write_text(table, encoding="utf-8")
    print(table)


if __name__ == "__main__":
    main()
