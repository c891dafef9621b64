import json
import shutil
import subprocess
import time

import nibabel
import numpy as np
import pytest
import torch

FUSION, RECON = "sct_stn_fusion", "trajectory_cbct_recon"


@pytest.fixture(scope="module")
def post(module_shell, bundles, inputs):
    """Starts the stock app on loopback. `post(route, *curl options)` gives the status and the answer's file."""
    shell, folder, port = module_shell, module_shell.folder, module_shell.free_port()
    shutil.copytree(shell.root / ".hosts/label/monailabel/sample-apps/monaibundle", folder / "app")
    for root in bundles.values():
        shutil.copytree(root, folder / "app/model" / root.name)
    shorten_training(folder / "app/model" / FUSION / "configs/train.json")
    torch.save({"other.weight": torch.ones(1)}, folder / "app/model" / RECON / "models/other_network.pt")
    cbct, planning_ct = inputs["fusion"].values()
    for name, source in {".": cbct, "planning_ct": planning_ct, "labels/final": planning_ct}.items():
        (folder / "studies" / name).mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / "studies" / name / "patient.nii.gz")

    def request(route, *options):
        url = f"http://127.0.0.1:{port}/{route}"
        curl = "curl", "--silent", "--noproxy", "*", "--output", "answer.nii.gz", "--write-out", "%{http_code}"
        return int(
            subprocess.run([*curl, *options, url], cwd=folder, capture_output=True).stdout
        ), folder / "answer.nii.gz"

    command = f"-m monailabel.main start_server --app app --studies studies --host 127.0.0.1 --port {port}"
    command += f" --conf models {FUSION},{RECON} --conf zoo_source local --conf sam2 false"
    environment = shell.environment | {"PATH": f"{shell.python('label').parent}:{shell.environment['PATH']}"}
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(
            [shell.python("label"), *command.split()], cwd=folder, env=environment, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + 300
        while request("info/")[0] != 200:
            assert server.poll() is None and time.monotonic() < deadline, (folder / "server.log").read_text("utf-8")
            time.sleep(1)
        yield lambda route, *options: request(route, "--request", "POST", *options)
    finally:
        server.terminate()
        server.wait()


def shorten_training(config_file):
    config = json.loads(config_file.read_text("utf-8"))
    config_file.write_text(json.dumps(config | {"steps_per_epoch": 2}))


def params(**entries):
    return "--form-string", f"params={json.dumps(entries, default=str)}"


@pytest.mark.parametrize("way", ["folder", "upload", "path"])
def test_fusion(post, inputs, assert_like_the_command, way):
    cbct, planning_ct = inputs["fusion"].values()
    options = {
        "folder": ("&image=patient", *params(result_dtype="uint8")),
        "upload": ("", "-F", f"file=@{cbct}", "-F", f"label=@{planning_ct}"),
        "path": ("", "-F", f"file=@{cbct}", *params(planning_ct=planning_ct)),
    }[way]
    status, answer = post(f"infer/{FUSION}?output=image{options[0]}", *options[1:])
    assert status == 200
    assert_like_the_command("fusion", answer)


@pytest.mark.parametrize("way", ["upload", "path"])
def test_reconstruction(post, inputs, scan_case, assert_like_the_command, way):
    geometry = scan_case / "geometry.xml"
    options = ("-F", f"label=@{geometry}") if way == "upload" else params(geometry=geometry, result_dtype="uint16")
    status, answer = post(f"infer/{RECON}?output=image", "-F", f"file=@{scan_case / 'projections.mha'}", *options)
    assert status == 200
    assert_like_the_command("recon", answer)


def test_options_reach_the_bundle_and_checks_come_back(post, inputs):
    projections, geometry = inputs["recon"].values()
    request = "-F", f"file=@{projections}", *params(geometry=geometry, method="fdk", voxel_mm=3, hu=True)
    volume = nibabel.load(post(f"infer/{RECON}?output=image", *request)[1])
    assert volume.header.get_zooms() == pytest.approx((3, 3, 3)) and np.median(volume.get_fdata()) < -500
    result = json.loads(post(f"infer/{RECON}?output=json", *request)[1].read_text("utf-8"))
    assert result["unit"] == "HU" and any("FDK" in check["name"] for check in result["checks"])


def test_wrong_weights_and_a_missing_geometry_are_errors(post, module_shell, inputs):
    projections, geometry = inputs["recon"].values()
    for entries, cause in (
        ({"geometry": geometry, "model_filename": "other_network.pt"}, "do not fit"),
        ({}, "is missing"),
    ):
        assert post(f"infer/{RECON}?output=image", "-F", f"file=@{projections}", *params(**entries))[0] == 500
        post("info/")  # the server logs an error after it has answered
        assert cause in (module_shell.folder / "server.log").read_text("utf-8")


def test_training_starts_from_the_shipped_weights_and_leaves_them(post, module_shell):
    shipped = module_shell.folder / "app/model" / FUSION / "models/model.pt"
    before, request = shipped.read_bytes(), {"max_epochs": 1, "val_split": 0, "device": "cpu"}
    assert post(f"train/{FUSION}?run_sync=true", "--json", json.dumps(request))[0] == 200
    (best,) = module_shell.folder.rglob("training-*/best.pt")
    start, end = (
        torch.cat([tensor.flatten().float() for tensor in torch.load(path).values()]) for path in (shipped, best)
    )
    assert 0 < (end - start).norm() < 0.2 * start.norm() and shipped.read_bytes() == before
