import csv

import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from cbctkit.errors import InputError
from cbctkit.geometry import Grid
from cbctkit.images import Volume, resample, smooth
from cbctkit.io import read_volume, write_volume
from cbctkit.simulation import torso_phantom
from sct_fusion.paper.evaluation import registration_error_mm
from sct_fusion.paper.losses import PaperLoss, vgg_features
from sct_fusion.paper.misalignment import RandMisalignd
from sct_fusion.paper.network import PaperNetwork, SpatialTransformer, warped
from sct_fusion.paper.protocol import Protocol
from sct_fusion.paper.sampling import to_units

GRID = Grid.centered((20, 16, 12), (16, 15, 18), (5, -3, 8))


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def smooth_torso():
    return smooth(torso_phantom(GRID).data, 1.0)[None]


@pytest.mark.parametrize("signs", [(1, 1, 1, 1), (-1, -1, 1, 1)])
def test_the_misalignment_is_torchios(signs):
    torchio = pytest.importorskip("torchio")
    data, affine = smooth_torso(), np.diag(signs) @ GRID.voxel_to_world
    transform = RandMisalignd("ct", 1.0, couch_mm=15).set_random_state(3)
    ours = transform({"ct": MetaTensor(data, affine=affine)})["ct"].as_tensor()
    drawn = (tuple(values.tolist()) for values in (transform.scales, transform.angles_deg, transform.shift_mm))
    theirs = torchio.Affine(*drawn)(torchio.ScalarImage(tensor=data, affine=affine)).data
    assert (ours - data).abs().max() > 200
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0)


def test_the_ranges_are_the_papers():
    transform, draws = RandMisalignd("ct", 0.5).set_random_state(0), []
    for _ in range(300):
        transform.randomize()
        draws.append([transform.scales, transform.angles_deg, transform.shift_mm])
    extremes = [np.min(draws, axis=(0, 2)), np.max(draws, axis=(0, 2))]
    np.testing.assert_allclose(extremes, [[0.75, -11.25, 0], [1.25, 11.25, 0.025]], rtol=0.01, atol=2e-4)


def test_the_recorded_alignment_undoes_the_misalignment():
    ramp = GRID.points() @ torch.tensor([1.0, 2.0, -3.0])
    transform = RandMisalignd("ct", 0.25, couch_mm=10).set_random_state(0)
    moved = transform({"ct": MetaTensor(ramp[None], affine=GRID.voxel_to_world.copy())})["ct"].as_tensor()[0]
    back = resample(Volume(moved, GRID), GRID, transform.alignment, antialias=False).data
    assert (back - ramp)[4:-4, 4:-4, 4:-4].abs().max() < 0.01 < (moved - ramp)[4:-4, 4:-4, 4:-4].abs().mean()


def test_the_transformer_recovers_a_known_affine():
    torch.manual_seed(0)
    body = torch.nn.functional.pad(torso_phantom(Grid.centered((14, 10, 6), 24)).data, [3] * 6, value=-1000)
    target, affine = smooth(body, 1.0)[None], torch.tensor(GRID.voxel_to_world)
    sample = RandMisalignd("ct", 0.5, couch_mm=15).set_random_state(1)({"ct": MetaTensor(target, affine=affine)})
    sample |= {"affine": affine, "mask": target > -500}
    ct, target = to_units(sample["ct"].as_tensor())[None], to_units(target)[None]
    transformer, errors = SpatialTransformer(), []
    optimizer = torch.optim.Adam(transformer.parameters(), 5e-4)
    for _ in range(120):
        estimate = transformer(torch.cat([ct, target], dim=1))
        errors.append(registration_error_mm(sample | {"estimate": estimate[0].detach()}))
        optimizer.zero_grad()
        (warped(ct, estimate) - target).square().mean().backward()
        optimizer.step()
    assert errors[0] > 12 and errors[-1] < 4  # a voxel is 16 mm


def test_the_networks_have_the_papers_sizes():
    network = PaperNetwork("paper_mm_stn")
    shapes = [tuple(weight.shape[:3]) for weight in network.transformer.parameters() if weight.ndim > 1]
    assert shapes == [(16, 2, 7), (32, 16, 5), (64, 32, 3), (32, 4096), (12, 32)]
    norms = [layer.num_features for layer in network.unet.modules() if isinstance(layer, torch.nn.BatchNorm3d)]
    assert norms == [width for width in (32, 64, 128, 256, 128, 64, 32) for _ in range(2)]


def test_the_loss_has_the_papers_weights_and_reaches_every_layer(vgg_file):
    torch.manual_seed(0)
    network, target = PaperNetwork("paper_mm_stn"), smooth_torso()[None]
    torch.nn.init.normal_(network.transformer.affine.weight, std=1e-3)
    terms = PaperLoss(vgg_file)(network, {"cbct": target + 50, "ct": target.roll(1, 2), "target": target})
    expected = 0.2 * terms["mae"] + 0.1 * terms["one_minus_ssim"] + 0.7 * terms["perceptual"]
    assert (terms["loss"] - expected).item() == pytest.approx(1e-3 * terms["registration"].item(), rel=0.01)
    expected.backward()  # the U-Net's loss alone reaches the transformer
    assert [name for name, weight in network.named_parameters() if not weight.grad.any()] == []


def test_missing_vgg_weights_are_an_error(tmp_path, monkeypatch):
    def offline(*arguments):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(InputError, match="--vgg_weights"):
        vgg_features()
    torch.save({"features.0.weight": torch.zeros(1)}, tmp_path / "other.pth")
    with pytest.raises(InputError, match="VGG16"):
        vgg_features(tmp_path / "other.pth")


def test_splits_go_by_patient_and_differ_by_seed(tmp_path):
    for name in (f"p{number}_{scan}.nii" for number in range(20) for scan in "ab"):
        (tmp_path / name).touch()
    protocols = [Protocol(dataset_dir=tmp_path, seed=seed) for seed in range(4)]
    parts = [{each.patient for each in protocols[0].subjects(part)} for part in ("training", "validation", "test")]
    assert [len(part) for part in parts] == [14, 4, 2] and len(set.union(*parts)) == 20
    assert len({tuple(protocol.subjects("test")) for protocol in protocols}) == 4


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """One shaded CBCT with its CT, three times over, so that validation and test see the training case."""
    root, ct = tmp_path_factory.mktemp("pairs"), torso_phantom(Grid.centered((16, 16, 8), 20))
    for name in "abc":
        write_volume(ct, root / name / "ct.nii")
        write_volume(ct.with_data(0.7 * ct.data - 300), root / name / "cbct.nii")
    return root


@pytest.mark.parametrize("variant", ["paper_base", "paper_mm", "paper_mm_stn"])
def test_each_variant_overfits_evaluates_and_infers(run_variant, pairs, vgg_file, variant):
    data = {"dataset_dir": str(pairs), "downsampling": 1, "vgg_weights": vgg_file, "alpha_a": 0.1}
    budget = {"epochs": 1, "repeats": 40, "accumulation": 1, "learning_rate": 3e-3, "slice_step": 8}
    weights = str(run_variant("sct_stn_fusion", "train", variant, **data, **budget) / "best.pt")
    scores = run_variant("sct_stn_fusion", "evaluate", variant, weights=weights, **data)
    assert float(rows_of(scores / "cases.csv")[0]["mae"]) < 0.25  # the best constant is about 0.9 off
    assert (scores / "examples.png").exists()
    files = {"cbct": str(pairs / "a" / "cbct.nii"), "planning_ct": str(pairs / "a" / "ct.nii")}
    result = read_volume(run_variant("sct_stn_fusion", "inference", variant, weights=weights, **files) / "sct.nii.gz")
    assert (result.data - read_volume(files["planning_ct"]).data).abs().mean() < 125


def test_ct_only_is_exact_until_it_is_misaligned(run_variant, vgg_file):
    options = {"voxel_mm": 20, "downsampling": 1, "views": 16, "vgg_weights": vgg_file, "overwrite": True}
    aligned, moved = (
        rows_of(run_variant("sct_stn_fusion", "evaluate", "ct_only", alpha_a=alpha_a, **options) / "cases.csv")[0]
        for alpha_a in (0, 1)
    )
    assert [float(aligned[score]) for score in ("mae", "perceptual", "registration_mm")] == pytest.approx(
        [0] * 3, abs=1e-3
    )
    assert float(moved["mae_hu"]) > 50 and float(moved["registration_mm"]) > 15


def test_gradients_of_a_small_volume_hold_under_autocast():
    torch.manual_seed(0)
    network, images, gradients = PaperNetwork("paper_base"), torch.randn(1, 1, 16, 16, 8), []
    for enabled in False, True:
        network.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            network(images, images)["sct"].square().mean().backward()
        gradients.append(network.unet.downs[-1].convs.conv_1.conv.weight.grad.clone())
    assert (gradients[1] - gradients[0]).norm() < 0.01 * gradients[0].norm()
