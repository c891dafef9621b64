import json
import subprocess
import sys

import monai.bundle
import pytest
import torch
from monai.bundle import ConfigWorkflow

import cbctkit as library
from cbctkit.api import ReconstructionJob, SynthesisJob
from cbctkit.errors import InputError
from cbctkit.io import read_volume

RECON, FUSION = ReconstructionJob.bundle_root / "configs", SynthesisJob.bundle_root / "configs"
pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")
each_bundle = pytest.mark.parametrize("configs", [RECON, FUSION], ids=["recon", "fusion"])


def test_the_runner_and_the_command_give_the_same_volume(cbctkit, scan_case, tmp_path):
    projections, geometry = str(scan_case / "projections.mha"), str(scan_case / "geometry.xml")
    config = str(RECON / "inference.json")
    monai.bundle.run("inference", config_file=config, projections=projections, geometry=geometry, output_dir=2024)
    monai.bundle.run(config_file=config, dataset_dir=str(scan_case), output_dir="cases")
    cbctkit("reconstruct", projections, "--geometry", geometry, "--out", "command")
    expected = read_volume("command/volume.nii.gz")
    for folder in (tmp_path / "2024", tmp_path / "cases" / scan_case.name):
        volume = read_volume(folder / "volume.nii.gz")
        assert volume.grid.matches(expected.grid)
        torch.testing.assert_close(volume.data, expected.data)


@each_bundle
@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ("train", {"run_id": "train"}, "Unknown run id 'train'"),
        ("train", {"init_id": "more_cts"}, "Unexpected argument 'more_cts'"),
        ("inference", {"run_id": "inference", "init_id": "a.nii"}, "Unexpected argument 'a.nii'"),
        ("train", {"epoch": 1}, "Did you mean --epochs"),
        ("train", {"resume": "no"}, "True or False"),
        ("train", {"learning_rate": "fast"}, "takes a number"),
        ("train", {"dataset_dir": "nowhere"}, "nowhere"),
        ("evaluate", {"weight": "a.pt"}, "Did you mean --weights"),
        ("evaluate", {"dataset_dir": "nowhere"}, "nowhere"),
        ("inference", {"dataset_dir": "nowhere"}, "nowhere"),
        ("inference", {"dataset_dir": "."}, "holds no cases"),
        ("inference", {}, "is missing"),
    ],
)
def test_what_monai_would_ignore_is_refused(configs, config, options, cause, tmp_path):
    with pytest.raises(RuntimeError) as raised:
        monai.bundle.run(config_file=str(configs / f"{config}.json"), **options)
    error = raised.value
    while not isinstance(error, InputError):
        error = error.__cause__
    assert cause in str(error) and not list(tmp_path.iterdir())


def test_a_misspelt_key_in_an_overlay_is_refused(tmp_path):
    (tmp_path / "overlay.json").write_text('{"learning_rat": 0.1, "dataset_dir": "nowhere"}', encoding="utf-8")
    with pytest.raises(RuntimeError) as raised:
        monai.bundle.run(config_file=[str(RECON / "train.json"), str(tmp_path / "overlay.json")])
    assert "Did you mean 'learning_rate'" in str(raised.value.__cause__)


def test_the_runner_reports_in_one_line():
    command = [sys.executable, "-W", "ignore", "-m", "monai.bundle", "run", "--config_file", FUSION / "inference.json"]
    run = subprocess.run(
        [*command, "--cbct", "nowhere.nii", "--method", "deformed-ct"], capture_output=True, encoding="utf-8"
    )
    assert run.returncode == 1 and run.stderr.splitlines()[-1].startswith("Error: ")
    assert "nowhere.nii" in run.stderr and "Traceback" not in run.stderr


def test_a_library_of_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(library, "__version__", "0.0.1")
    with pytest.raises(RuntimeError) as raised:
        monai.bundle.run(config_file=str(FUSION / "inference.json"))
    assert "cbctkit 0.0.1 was imported" in str(raised.value.__cause__)


@each_bundle
@pytest.mark.parametrize(("config", "kind"), [("train", "train"), ("evaluate", "infer"), ("inference", "infer")])
def test_configs_have_monais_required_ids(configs, config, kind, tmp_path):
    workflow = ConfigWorkflow(str(configs / f"{config}.json"), workflow_type=kind)
    workflow.initialize()
    assert workflow.check_properties() == [] and workflow.bundle_root == str(configs.parent)
    assert not list(tmp_path.iterdir())


@each_bundle
def test_metadata_describes_the_network_and_the_version(configs):
    metadata = json.loads((configs / "metadata.json").read_text("utf-8"))
    assert metadata["version"] == library.__version__ and metadata["version"] in metadata["changelog"]
    files = {"meta_file": str(configs / "metadata.json"), "config_file": str(configs / "inference.json")}
    monai.bundle.verify_net_in_out("network_def", **files)


@each_bundle
def test_metadata_passes_monais_schema(configs, data_dir):
    schema = data_dir / "formats" / "meta_schema_20240725.json"
    monai.bundle.verify_metadata(str(configs / "metadata.json"), str(schema))
