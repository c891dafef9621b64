import os
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from cbctkit.geometry import Grid
from cbctkit.images import Volume
from cbctkit.io import write_volume
from cbctkit.simulation import random_object, simulate, torso_phantom
from cbctkit.workflows.simulating import write_simulation

settings.register_profile("seeded", derandomize=True, max_examples=15, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real scans, which is not part of the project."""
    folder = Path(os.environ.get("CBCTKIT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("real scans are missing; set CBCTKIT_DATA to their folder")
    return folder


@pytest.fixture
def least_activity():
    """Runs a job, and gives the least share of non-zero inputs that any convolution of `network` had."""

    def measure(network, job):
        shares = defaultdict(list)
        with ExitStack() as hooks:
            for layer in network.modules():
                if isinstance(layer, torch.nn.Conv3d):
                    hooks.enter_context(
                        layer.register_forward_pre_hook(lambda at, x: shares[at].append((x[0] != 0).float().mean()))
                    )
            job()
        return min(float(torch.stack(each).mean()) for each in shares.values())

    return measure


@pytest.fixture(scope="session")
def scan_case(tmp_path_factory):
    """A folder with projections.mha, geometry.xml and truth.nii.gz of a small, lopsided object off the origin."""
    folder = tmp_path_factory.mktemp("scan_case")
    write_simulation(*simulate(random_object(Grid.centered((28, 24, 20), 2.0, (9, -5, 3)), seed=1), views=40), folder)
    return folder


@pytest.fixture(scope="session")
def pair_case(tmp_path_factory):
    """A folder with cbct.nii.gz, which reads 150 HU low, and planning_ct.nii.gz, which lies (10, -6, 8) mm off."""
    folder = tmp_path_factory.mktemp("pair_case")
    today = torso_phantom(Grid.centered((72, 60, 20), (4.5, 4.0, 5.0)))
    write_volume(today.with_data((today.data - 150).clamp(min=-1000)), folder / "cbct.nii.gz")
    planned = torso_phantom(Grid.centered((72, 54, 28), 5.0))
    write_volume(
        Volume(planned.data, Grid.centered((72, 54, 28), 5.0, (10, -6, 8)), "HU"), folder / "planning_ct.nii.gz"
    )
    return folder
