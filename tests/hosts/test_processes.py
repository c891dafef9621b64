import csv
import json
import shutil

import pytest
import torch

each_bundle = pytest.mark.parametrize("bundle", ["fusion", "recon"])


def torchrun(shell, job, config_files, *options, succeeds=True):
    """Two gloo processes on loopback."""
    launch = "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port"
    bundle = "-m", "monai.bundle", "run", job, "--config_file", [str(path) for path in config_files]
    command = shell.python("bare"), *launch, shell.free_port(), *bundle, "--device", "cpu", "--output_dir", "out"
    return shell(*command, *options, succeeds=succeeds, GLOO_SOCKET_IFNAME="lo")


@each_bundle
def test_both_ranks_end_with_equal_trained_weights(shell, bundles, short_training, bundle):
    save = "$torch.save(@network.state_dict(), '{}' + os.environ['RANK'])"
    overlay = {"run": [save.format("before"), "$@train#trainer.run()", save.format("after")]}
    (shell.folder / "save.json").write_text(json.dumps(overlay))
    configs = [bundles[bundle] / "configs" / name for name in ("train.json", "multi_gpu_train.json")]
    torchrun(shell, "training", [*configs, "save.json"], *short_training[bundle])
    before, first, second = (torch.load(shell.folder / name).values() for name in ("before0", "after0", "after1"))
    assert all(map(torch.equal, first, second)) and not all(map(torch.equal, first, before))
    with (shell.folder / "out/history.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["2", "4"]  # each rank takes half of the 4 samples


@pytest.mark.parametrize(("bundle", "product"), [("fusion", "sct.nii.gz"), ("recon", "volume.nii.gz")])
def test_inference_does_each_case_once(shell, bundles, inputs, assert_like_the_command, bundle, product):
    for case in "abc":
        shutil.copytree(next(iter(inputs[bundle].values())).parent, shell.folder / "cases" / case)
    (shell.folder / "cases/empty").mkdir()
    run = torchrun(
        shell, "inference", [bundles[bundle] / "configs/inference.json"], "--dataset_dir", "cases", succeeds=False
    )
    assert run.stderr.count("Error in case empty") == 1 and "1 of 4 cases failed" in run.stderr
    for case in "abc":
        assert run.stdout.count(f"out/{case}/{product}") == 1
        assert_like_the_command(bundle, shell.folder / "out" / case / product)


@pytest.mark.parametrize(
    ("bundle", "options", "cases"),
    [
        ("fusion", "--phantoms [0,1,2] --draws 1 --alphas []", 3),
        ("recon", "--settings saddle,objects --width 16 --objects 2 --object_size 12 --object_views 8", 3),
    ],
)
def test_evaluation_scores_each_case_once(shell, bundles, bundle, options, cases):
    run = torchrun(shell, "evaluation", [bundles[bundle] / "configs/evaluate.json"], *options.split())
    with (shell.folder / "out/cases.csv").open() as file:
        scored = [(row["case"], row["setting"]) for row in csv.DictReader(file) if row["method"] == "learned"]
    assert len(scored) == len(set(scored)) == cases and run.stdout.count("Wrote out") == 1
