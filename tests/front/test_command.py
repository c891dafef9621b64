import errno
import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from cbctkit import api
from cbctkit.geometry import ORBITS
from cbctkit.io import read_scan, read_volume, write_volume
from cbctkit.workflows import jobs


@pytest.fixture
def scan(scan_case):
    return scan_case / "projections.mha", "--geometry", scan_case / "geometry.xml"


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_help_imports_nothing_heavy():
    code = "import atexit, sys, cbctkit.cli; atexit.register(lambda: print(*sys.modules)); cbctkit.cli.main()"
    printed = subprocess.run(
        [sys.executable, "-c", code, "--help"], capture_output=True, encoding="utf-8", check=True
    ).stdout
    assert "synthesize" in printed and not {"torch", "numpy", "monai"} & set(printed.split())


@pytest.mark.parametrize(
    ("command", "choices"),
    [("reconstruct", api.ReconstructionJob.methods), ("synthesize", api.SynthesisJob.methods), ("simulate", ORBITS)],
)
def test_help_lists_every_choice(cbctkit, command, choices):
    text = "".join(cbctkit(command, "--help")[1].out.split())
    assert all(choice in text for choice in choices)


def test_reconstruct_by_default(cbctkit, scan, scan_case, tmp_path):
    assert cbctkit("reconstruct", *scan, "--like", scan_case / "truth.nii.gz", "--out", "out")[0] == 0
    assert names(tmp_path / "out") == ["report.html", "result.json", "volume.nii.gz"]
    volume, truth = read_volume(tmp_path / "out/volume.nii.gz"), read_volume(scan_case / "truth.nii.gz")
    assert volume.grid.matches(truth.grid) and (volume.data - truth.data).norm() < 0.15 * truth.data.norm()
    result = json.loads((tmp_path / "out/result.json").read_text("utf-8"))
    shipped = (api.ReconstructionJob.bundle_root / "models/model.pt").read_bytes()
    assert (result["method"], result["weights_sha256"]) == ("learned", hashlib.sha256(shipped).hexdigest())
    assert result["checks"] and result["timings"] and len(result["curves"]["view_residuals"]) == 40
    assert all(scan_case.name not in (tmp_path / "out" / name).read_text("utf-8") for name in jobs.SUMMARY_FILES)


def test_reconstruct_in_hu_equals_the_api(cbctkit, scan, tmp_path):
    cbctkit("reconstruct", *scan, "--method", "fdk", "--voxel-mm", 3, "--hu", "--water-per-mm", 0.025, "-o", "out")
    volume = read_volume(tmp_path / "out/volume.nii.gz")
    expected = api.reconstruct(read_scan(scan[0], scan[2]), method="fdk", voxel_mm=3).volume.data.cpu()
    assert volume.unit == "HU" and volume.grid.spacing_mm == pytest.approx(3)
    torch.testing.assert_close(volume.data, 1000 * (expected / 0.025 - 1), atol=0.01, rtol=0)


def test_synthesize_by_default(cbctkit, pair_case, tmp_path):
    pair = pair_case / "cbct.nii.gz", "--planning-ct", pair_case / "planning_ct.nii.gz"
    assert cbctkit("synthesize", *pair, "--out", tmp_path)[0] == 0
    assert names(tmp_path) == ["deformation.nii.gz", "report.html", "result.json", "rigid.tfm", "sct.nii.gz"]
    field = sitk.DisplacementFieldTransform(sitk.ReadImage(tmp_path / "deformation.nii.gz", sitk.sitkVectorFloat64))
    for transform in (sitk.ReadTransform(tmp_path / "rigid.tfm"), field):
        assert transform.TransformPoint((0, 0, 0)) == pytest.approx((-10, 6, 8), abs=2)
    cbct, sct = sitk.ReadImage(pair[0]), sitk.ReadImage(tmp_path / "sct.nii.gz")
    given, made = sitk.GetArrayFromImage(cbct), sitk.GetArrayFromImage(sitk.Resample(sct, cbct))
    assert np.median((made - given)[given > -300]) == pytest.approx(150, abs=20)


def test_simulate_is_seeded_and_takes_meshes(cbctkit, scan_case, tmp_path):
    (tmp_path / "part.obj").write_text("v 0 0 0\nv 9 0 0\nv 0 9 0\nv 0 0 9\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n")
    assert cbctkit("simulate", "part.obj", "--views", 3, "--voxel-mm", 4, "--orbit", "saddle", "-o", "mesh")[0] == 0
    assert names(tmp_path / "mesh") == ["geometry.xml", "projections.mha", "truth.nii.gz"]
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        cbctkit("simulate", scan_case / "truth.nii.gz", "--views", 3, "--photons", 1e4, "--seed", seed, "-o", out)
    a, b, c = (read_scan(tmp_path / out / "projections.mha", tmp_path / out / "geometry.xml").data for out in "abc")
    assert len(a) == 3 and torch.equal(a, b) and not torch.equal(a, c)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--metod", "fdk"], "--metod"),
        (["--method", "fbp"], "Unknown method 'fbp'"),
        (["--voxel-mm", "0"], "voxel_mm"),
        (["--voxel-mm", "nan"], "voxel_mm"),
        (["--voxel-mm", "fine"], "--voxel-mm"),
        (["--geometry", "nowhere.xml"], "nowhere.xml"),
        (["--weights", "nowhere.pt"], "nowhere.pt"),
        (["--device", "gpu"], "Unknown device"),
        (["--dataset-dir", "nowhere"], "nowhere"),
    ],
)
def test_bad_options_get_one_line_and_no_output(cbctkit, scan, tmp_path, options, cause):
    status, printed = cbctkit("reconstruct", *scan, "--out", "results/first", *options)
    assert status != 0 and cause in printed.err and printed.err.count("\n") == 1
    assert not [path for path in tmp_path.rglob("*") if path.name != "results"]


@pytest.mark.parametrize(("spoil", "cause"), [(lambda views: views[:-1], "39"), (lambda views: views * np.nan, "NaN")])
def test_bad_projections_get_one_line_and_no_output(cbctkit, scan, tmp_path, spoil, cause):
    sitk.WriteImage(
        sitk.GetImageFromArray(spoil(sitk.GetArrayFromImage(sitk.ReadImage(scan[0])))), tmp_path / "bad.mha"
    )
    status, printed = cbctkit("reconstruct", "bad.mha", *scan[1:], "--pixel-mm", 3, "--out", "out")
    assert status == 1 and cause in printed.err and printed.err.count("\n") == 1
    assert names(tmp_path) == ["bad.mha"]


def test_a_full_disk_keeps_the_earlier_result(cbctkit, scan, tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    command = "reconstruct", *scan, "--method", "fdk", "--out", tmp_path
    cbctkit(*command)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "--overwrite" in cbctkit(*command, "--hu")[1].err
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "write_result", fail)
        status, printed = cbctkit(*command, "--hu", "--overwrite")
    assert status == 1 and printed.err.endswith("No space left on device\n")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert cbctkit(*command, "--hu", "--overwrite")[0] == 0 and read_volume(tmp_path / "volume.nii.gz").unit == "HU"


def test_one_bad_case_does_not_stop_the_others_and_a_rerun_continues(cbctkit, scan_case, tmp_path):
    for name in "abc":
        shutil.copytree(scan_case, tmp_path / "cases" / name)
    (tmp_path / "cases/b/geometry.xml").write_text("broken")
    command = "reconstruct", "--dataset-dir", "cases", "--method", "fdk", "--out", "cases/results"
    status, printed = cbctkit(*command)
    assert status == 1 and "Error in case b" in printed.err and "1 of 3 cases failed" in printed.err
    assert names(tmp_path / "cases/results") == ["a", "c"]
    shutil.copy(scan_case / "geometry.xml", tmp_path / "cases/b")
    status, printed = cbctkit(*command)
    assert status == 0 and [line.split()[0] for line in printed.out.splitlines()] == ["Kept", "Wrote", "Kept"]
    for change in (["--hu"], ["--like", scan_case / "truth.nii.gz"]):
        status, printed = cbctkit(*command, *change)
        assert status == 1 and printed.err.count("other inputs, options") == 3


def test_an_ambiguous_case_is_reported(cbctkit, pair_case, tmp_path):
    shutil.copytree(pair_case, tmp_path / "cases/a")
    write_volume(read_volume(pair_case / "cbct.nii.gz"), tmp_path / "cases/a/cbct.mha")
    status, printed = cbctkit("synthesize", "--dataset-dir", "cases", "--method", "deformed-ct")
    assert status == 1 and "cbct.mha and cbct.nii.gz" in printed.err
