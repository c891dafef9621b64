"""The hosts run in the environments that `build_environments` makes, from unpacked zips, outside the checkout."""

import os
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest

from cbctkit import api
from cbctkit.io import read_scan, write_scan

ROOT = Path(__file__).parents[2]


class Shell:
    """Runs programs with nothing on PYTHONPATH."""

    def __init__(self, folder):
        self.folder, self.root = folder, ROOT
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def __call__(self, *command, succeeds=True, **variables):
        environment = self.environment | variables
        run = subprocess.run(
            list(map(str, command)), cwd=self.folder, env=environment, capture_output=True, encoding="utf-8"
        )
        assert (run.returncode == 0) == succeeds, f"{run.stdout[-3000:]}\n{run.stderr[-3000:]}"
        return run

    @staticmethod
    def python(host):
        return ROOT / ".hosts" / host / "bin" / "python"

    @staticmethod
    def free_port():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return server.getsockname()[1]


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture(scope="module")
def module_shell(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("host"))


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    return api.pack(tmp_path_factory.mktemp("archives"))


@pytest.fixture(scope="session")
def bundles(archives, tmp_path_factory):
    """The unpacked bundles, by their short names."""
    folder = tmp_path_factory.mktemp("unpacked") / "my bundles"
    for archive in archives:
        with zipfile.ZipFile(archive) as opened:
            opened.extractall(folder)
    return {"fusion": folder / "sct_stn_fusion", "recon": folder / "trajectory_cbct_recon"}


@pytest.fixture(scope="session")
def inputs(scan_case, pair_case, tmp_path_factory):
    """Each bundle's input files, all NIfTI, by their roles."""
    folder = tmp_path_factory.mktemp("nifti_scan")
    scan = {"projections": folder / "projections.nii.gz", "geometry": folder / "geometry.xml"}
    write_scan(read_scan(scan_case / "projections.mha", scan_case / "geometry.xml"), *scan.values())
    return {"recon": scan, "fusion": {role: pair_case / f"{role}.nii.gz" for role in ("cbct", "planning_ct")}}


@pytest.fixture(scope="session")
def assert_like_the_command(inputs, tmp_path_factory):
    """Checks that a NIfTI file is float32, and equals what `cbctkit` makes from `inputs`."""
    folder = tmp_path_factory.mktemp("command")
    (projections, geometry), (cbct, planning_ct) = inputs["recon"].values(), inputs["fusion"].values()
    command = Path(sys.executable).with_name("cbctkit")
    subprocess.run([command, "reconstruct", projections, "--geometry", geometry, "-o", folder / "recon"], check=True)
    subprocess.run([command, "synthesize", cbct, "--planning-ct", planning_ct, "-o", folder / "fusion"], check=True)

    def check(bundle, path):
        found, expected = nibabel.load(path), nibabel.load(next((folder / bundle).glob("[sv]*.nii.gz")))
        assert found.get_data_dtype() == np.float32 and found.shape == expected.shape
        np.testing.assert_allclose(found.affine, expected.affine, atol=1e-3)
        difference, span = np.abs(found.get_fdata() - expected.get_fdata()), np.ptp(expected.get_fdata())
        assert difference.mean() < 1e-4 * span and difference.max() < 1e-2 * span

    return check


@pytest.fixture(scope="session")
def short_training():
    """Options that make each bundle's training last seconds."""
    return {
        "fusion": ["--epochs", 2, "--steps_per_epoch", 4, "--validation_pairs", 1],
        "recon": ["--epochs", 2, "--steps_per_epoch", 4, "--scene_voxels", 20000],
    }
