import csv
from pathlib import Path

import torch
from monai.bundle import run

CONFIGS = Path(__file__).parents[2] / "bundles" / "trajectory_cbct_recon" / "configs"


def test_training_then_evaluation_through_the_real_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny = {"epochs": 1, "steps_per_epoch": 2, "scene_voxels": 3000, "validate#dataset#length": 1}
    run("training", config_file=str(CONFIGS / "train.json"), output_dir="trained", **tiny)
    assert torch.load("trained/best.pt", weights_only=True)["refiner.head.weight"].any()

    tiny = {"settings": "saddle,objects", "width": 16, "objects": 1, "object_size": 12, "object_views": 8}
    options = {"weights": "trained/best.pt", "tv_strengths": [1, 1000], "output_dir": "scores"}
    run("evaluation", config_file=str(CONFIGS / "evaluate.json"), **options, **tiny)
    with Path("scores/cases.csv").open() as file:
        scores = {(row["setting"], row["method"]): float(row["psnr"]) for row in csv.DictReader(file)}
    assert scores["saddle", "learned"] > scores["saddle", "fdk"] > scores["saddle", "tv 1000"]
    comparison = Path("scores/comparison.md").read_text("utf-8")
    assert comparison.count("| tv 1 |") == 2 and "tv 1000" not in comparison
