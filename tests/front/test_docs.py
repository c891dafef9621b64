"""The manual's examples, run as written; training and evaluation are cut short."""

import re
import shlex
import shutil
from pathlib import Path

import fire
import monai.bundle
import pytest

from cbctkit.geometry import Grid
from cbctkit.io import read_volume, write_volume
from cbctkit.simulation import torso_phantom

ROOT = Path(__file__).parents[2]
SHORTENED = {
    "trajectory_cbct_recon/configs/train.json": "--epochs 1 --steps_per_epoch 1 --scene_voxels 8000",
    "sct_stn_fusion/configs/train.json": "--epochs 1 --steps_per_epoch 1",
    "trajectory_cbct_recon/configs/evaluate.json": "--settings saddle --width 16 --tv_strengths [1]",
}
pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


def blocks(page, language):
    found = re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    assert found
    return found


@pytest.fixture
def run_page(cbctkit, tmp_path, monkeypatch, scan_case, pair_case):
    for case, folder in ((scan_case, "."), (pair_case, "."), (scan_case, "cases/first")):
        shutil.copytree(case, tmp_path / folder, dirs_exist_ok=True)
    for seed, folder in enumerate(("my_cts", "my_test_cts")):
        write_volume(torso_phantom(Grid.centered((60, 46, 24), 6.0), seed), tmp_path / folder / "patient.nii.gz")
    (tmp_path / "bundles").symlink_to(ROOT / "bundles")

    def run(page, which=slice(None)):
        for line in "".join(blocks(page, "sh")[which]).replace("\\\n", "").splitlines():
            line += "".join(f" {options}" for config, options in SHORTENED.items() if config in line)
            match shlex.split(line) if not line.startswith("#") else []:
                case ["cbctkit", *arguments]:
                    assert cbctkit(*arguments)[0] == 0, line
                case ["python", "-m", "monai.bundle", "run", *arguments]:
                    fire.Fire(monai.bundle.run, arguments)
                case other:
                    assert not other

    return run


def test_python_api():
    exec("".join(blocks("python-api.md", "python")), {})


def test_configuration(run_page):
    Path("coarse.json").write_text(*blocks("configuration.md", "json"))
    run_page("configuration.md")
    assert Path("first/volume.nii.gz").read_bytes() == Path("second/volume.nii.gz").read_bytes()
    assert Path("third/sct.nii.gz").exists() and Path("volumes/first/volume.nii.gz").exists()
    coarse = read_volume("coarse/volume.nii.gz")
    assert coarse.unit == "HU" and coarse.grid.spacing_mm == pytest.approx(4)


def test_reconstruction(run_page):
    shutil.copy("my_cts/patient.nii.gz", "ct.nii.gz")
    run_page("reconstruction.md", slice(1))
    error_hu = read_volume("result/volume.nii.gz").data - read_volume("scan/truth.nii.gz", unit="HU").data
    assert error_hu.abs().mean() < 30


def test_synthetic_ct(run_page):
    run_page("synthetic-ct.md", slice(1))
    assert read_volume("result/sct.nii.gz").unit == "HU"


def test_training(run_page):
    run_page("training.md")
    assert len(list(Path("runs").glob("*/best.pt"))) == 3
    assert Path("runs/tuned/scores/summary.md").exists() and Path("tuned/volume.nii.gz").exists()
