import csv
import subprocess
import sys

import numpy as np
import pytest
import torch

from cbctkit.geometry import Alignment, Grid
from cbctkit.images import Volume, resample
from cbctkit.io import write_volume
from cbctkit.metrics import mae
from cbctkit.simulation import torso_phantom
from cbctkit.workflows import load_weights
from cbctkit.workflows.pool import Draw
from sct_fusion.cases import find_cases, split
from sct_fusion.evaluation import plan_trials
from sct_fusion.evaluation.scores import Reference
from sct_fusion.network import FusionNetwork
from sct_fusion.simulation import Protocol, posed, simulate_pair
from sct_fusion.training.examples import LAYERS
from sct_fusion.training.objective import FusionLoss

SMALL = Protocol(views=40, diameter_mm=240, height_mm=60, voxel_mm=(4, 4, 4), pixel_mm=4)


@pytest.fixture(scope="module")
def ct():
    return torso_phantom(Grid.centered((96, 72, 20), 4), seed=5)


@pytest.mark.parametrize("change", [False, True])
def test_a_simulated_pair_knows_its_alignment(ct, change):
    rng = np.random.default_rng(2)
    pair = simulate_pair(rng, posed(rng, ct, SMALL), SMALL, change=change)
    truth, field = resample(pair.truth, SMALL.grid), SMALL.field(SMALL.grid)
    true, rigid = (
        mae(resample(pair.planning_ct, SMALL.grid, alignment).data, truth.data, field)
        for alignment in (pair.alignment, Alignment(pair.alignment.matrix))
    )
    assert true < rigid
    assert (Reference(truth, field, pair.planning_ct, pair.alignment).changed.float().mean() > 0.003) == change


def test_scores_of_a_known_error():
    grid = Grid.centered((40, 40, 10), 4)
    body = grid.points()[..., :2].abs().amax(dim=-1) < 60
    truth = Volume(torch.where(body, 0.0, -1000), grid, "HU")
    scores = Reference(truth, torch.ones_like(body)).scores(truth.with_data(truth.data - 10 * body))
    assert scores["mae_hu"] == pytest.approx(10)
    assert scores["path_error_mm"] == pytest.approx(0.01 * 62, rel=1e-3)  # 1% of the mean depth


def test_scans_of_one_patient_stay_together_and_are_paired(ct, tmp_path):
    for name in ("p1", "p2_a", "p2_b"):
        write_volume(ct, tmp_path / f"{name}.nii")
    cases = find_cases(str(tmp_path))
    assert [case.name for case in split(cases, "validation")] == ["p2_a", "p2_b"]
    real = [trial for trial in plan_trials(cases, draws=1) if trial.setting == "real change"]
    assert [(trial.case.name, trial.other.name) for trial in real] == [("p2_a", "p2_b"), ("p2_b", "p2_a")]


def test_a_clinics_pair_gives_patches_whose_truth_is_not_an_input(patient, tmp_path):
    record = {"image": tmp_path / "cbct.nii", "label": tmp_path / "ct.nii"}
    write_volume(patient.cbct, record["image"])
    write_volume(patient.planning_ct, record["label"])
    np.random.seed(0)
    objective = FusionLoss(patches=2, patch_shape=(48, 48, 32))
    assert objective(FusionNetwork(), Draw([record], seed=0))["loss"] > 0
    layer = dict(zip(LAYERS, objective.pool.examples[0].layers.float(), strict=True))
    assert mae(layer["ct"], layer["truth"], layer["weight"]) > 10


def test_the_bundle_trains_and_evaluates_from_another_directory(ct, fusion_bundle, tmp_path):
    def run(job, config, *options):
        command = ["-m", "monai.bundle", "run", job, "--config_file", fusion_bundle / "configs" / config]
        subprocess.run([sys.executable, *command, "--dataset_dir", "cts", *options], cwd=tmp_path, check=True)

    (tmp_path / "cts").mkdir()
    write_volume(ct, tmp_path / "cts/phantom.nii")
    run("training", "train.json", "--output_dir", "run", "--epochs", "1", "--steps_per_epoch", "2")
    assert load_weights(FusionNetwork(), tmp_path / "run/best.pt").head.weight.abs().max() > 0
    options = ["--output_dir", "scores", "--weights", "run/best.pt", "--draws", "1", "--alphas", "[]"]
    run("evaluation", "evaluate.json", *options)
    rows = {
        row["method"]: row for row in csv.DictReader((tmp_path / "scores/cases.csv").read_text("utf-8").splitlines())
    }
    assert float(rows["learned"]["changed_mae_hu"]) < float(rows["rigid CT"]["changed_mae_hu"])
