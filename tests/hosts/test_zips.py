import zipfile

import pytest
import torch

from cbctkit import __version__, api
from cbctkit.workflows.weights import weights_hash

NAMES = ("sct_stn_fusion", "trajectory_cbct_recon")

each_bundle = pytest.mark.parametrize("bundle", ["fusion", "recon"])

MONAI_API = """
import sys, monai.bundle, torch
from pathlib import Path

for archive, options, output_dir in {jobs!r}:
    name = Path(archive).name.split("_v")[0]
    monai.bundle.download(name=name, url=Path(archive).as_uri(), bundle_dir="downloads", progress=False)
    configs = Path("downloads", name, "configs")
    network = monai.bundle.load(name, bundle_dir="downloads", device="cpu")
    weights = torch.load(configs.parent / "models/model.pt")
    assert all(torch.equal(tensor, weights[key].to(tensor)) for key, tensor in network.state_dict().items())
    for config, kind in ("train.json", "train"), ("inference.json", "infer"):
        workflow = monai.bundle.ConfigWorkflow(str(configs / config), workflow_type=kind)
        workflow.initialize()
        assert workflow.check_properties() == []
    monai.bundle.run(config_file=str(configs / "inference.json"), output_dir=output_dir, **options)
assert "downloads" in sys.modules["cbctkit"].__file__
"""


def runner(shell, root, command, config, *options):
    config_file = root / "configs" / config
    return shell(shell.python("bare"), "-m", "monai.bundle", *command.split(), "--config_file", config_file, *options)


def test_archives_are_reproducible_and_follow_the_zoo(archives, tmp_path):
    assert [path.name for path in archives] == [f"{name}_v{__version__}.zip" for name in NAMES]
    for name, archive, again in zip(NAMES, archives, api.pack(tmp_path), strict=True):
        assert archive.read_bytes() == again.read_bytes()
        members = zipfile.ZipFile(archive).infolist()
        names = {member.filename.removeprefix(f"{name}/") for member in members}
        assert names >= {
            "LICENSE",
            "configs/metadata.json",
            "models/model.pt",
            "docs/README.md",
            "docs/data_license.txt",
        }
        assert all(
            member.filename.startswith(f"{name}/") and "__pycache__" not in member.filename for member in members
        )
        assert all(member.file_size < 25e6 and member.date_time[0] == 1980 for member in members)


@pytest.mark.parametrize("host", ["bare", "plain", "label", "deploy"])
def test_no_host_has_the_library_installed(shell, host):
    assert "No module named" in shell(shell.python(host), "-c", "import cbctkit", succeeds=False).stderr


def test_monai_downloads_loads_and_runs_both_in_one_process(shell, archives, inputs, assert_like_the_command):
    jobs = [
        (str(archive), {role: str(path) for role, path in inputs[bundle].items()}, bundle)
        for archive, bundle in zip(archives, ("fusion", "recon"), strict=True)
    ]
    shell(shell.python("bare"), "-c", MONAI_API.format(jobs=jobs))
    assert_like_the_command("fusion", shell.folder / "fusion/sct.nii.gz")
    assert_like_the_command("recon", shell.folder / "recon/volume.nii.gz")


@each_bundle
def test_verify_net_in_out(shell, bundles, bundle):
    metadata = bundles[bundle] / "configs/metadata.json"
    run = runner(shell, bundles[bundle], "verify_net_in_out network_def", "inference.json", "--meta_file", metadata)
    assert "verified with no error" in run.stdout + run.stderr


@each_bundle
def test_fine_tuned_weights_serve_inference(shell, bundles, inputs, short_training, bundle):
    root, shipped = bundles[bundle], bundles[bundle] / "models/model.pt"
    before = shipped.read_bytes()
    run = runner(shell, root, "run training", "train.json", "--weights", shipped, *short_training[bundle])
    assert "built-in phantoms" in run.stdout + run.stderr and shipped.read_bytes() == before
    (best,) = shell.folder.glob("runs/training-*/best.pt")
    assert not all(map(torch.equal, torch.load(best).values(), torch.load(shipped).values()))
    files = [part for role, path in inputs[bundle].items() for part in (f"--{role}", path)]
    runner(shell, root, "run inference", "inference.json", *files, "--weights", best, "--output_dir", "out")
    assert weights_hash(best) in (shell.folder / "out/result.json").read_text("utf-8")
