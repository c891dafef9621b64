import sys
from pathlib import Path

import monai.bundle
import pytest
import torch

from sct_fusion.paper import losses

BUNDLES = Path(__file__).parents[2] / "bundles"


@pytest.fixture(scope="session")
def vgg_file(tmp_path_factory):
    """Seeded stand-ins with VGG16's names and shapes, so that tests need no download."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    widths = [3, 64, 64, 128, 128, 256, 256, 256, 512, 512, 512]
    for layer, before, after in zip((0, 2, 5, 7, 10, 12, 14, 17, 19, 21), widths, widths[1:], strict=False):
        tensors[f"features.{layer}.weight"] = (
            torch.randn(after, before, 3, 3, generator=generator) / (4.5 * before) ** 0.5
        )
        tensors[f"features.{layer}.bias"] = torch.zeros(after)
    path = tmp_path_factory.mktemp("vgg") / "vgg16.pth"
    torch.save(tensors, path)
    assert len(losses.vgg_features(path)) == 23
    return str(path)


@pytest.fixture
def run_variant(tmp_path, monkeypatch):
    """Runs a real config with a variant through MONAI's runner, from another directory. Returns the output folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.excepthook", sys.excepthook)

    def run(bundle, job, variant, **options):
        configs = BUNDLES / bundle / "configs"
        files = [str(configs / f"{job}.json"), str(configs / "variants" / f"{variant}.json")]
        monai.bundle.run(config_file=files, output_dir=job, **options)
        return tmp_path / job

    return run
