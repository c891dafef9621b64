from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from cbctkit.geometry import Grid
from cbctkit.images import resample
from cbctkit.simulation import torso_phantom
from cbctkit.workflows import load_weights
from sct_fusion.methods import synthesize
from sct_fusion.network import FusionNetwork
from sct_fusion.simulation import Protocol, scan_patient

BUNDLE = Path(__file__).parents[2] / "bundles" / "sct_stn_fusion"


@pytest.fixture(scope="session")
def fusion_bundle():
    return BUNDLE


@pytest.fixture(scope="session")
def shipped_fusion():
    return load_weights(FusionNetwork(), BUNDLE / "models" / "model.pt")


@pytest.fixture(scope="session")
def patient():
    """A phantom with a gas pocket and an implant that only today's CBCT has, and gas that only its planning CT has."""
    protocol = Protocol(views=150, diameter_mm=270, height_mm=96, voxel_mm=(3, 3, 3), pixel_mm=2.4, shading=0.6)
    grid = protocol.grid.padded((22, 4, 8), (22, 4, 8))
    today, planning_ct = torso_phantom(grid, seed=3), torso_phantom(Grid.centered((130, 96, 56), 3.1), seed=3, day=1)
    room = ndimage.distance_transform_edt((today.data.abs() < 150).numpy()) * protocol.field(grid).numpy()
    room *= (grid.points()[..., :2].norm(dim=-1) < 95).numpy() & (grid.points()[..., 2].abs() < 25).numpy()
    regions = {}
    for name, radius_mm in (("gas", 15), ("implant", 6), ("old_gas", 12)):
        center = grid.points()[np.unravel_index(room.argmax(), room.shape)]
        room *= ((grid.points() - center).norm(dim=-1) > 45).numpy()
        regions[name] = (protocol.grid.points() - center).norm(dim=-1) < radius_mm - 3
        edited = planning_ct if name == "old_gas" else today
        edited.data[(edited.grid.points() - center).norm(dim=-1) < radius_mm] = 3000 if name == "implant" else -1000
    return SimpleNamespace(
        cbct=scan_patient(np.random.default_rng(0), today, protocol),
        planning_ct=planning_ct,
        truth=resample(today, protocol.grid),
        whole=today,
        field=protocol.field(protocol.grid),
        **regions,
    )


@pytest.fixture(scope="session")
def learned(patient, shipped_fusion):
    return synthesize(patient.cbct, patient.planning_ct, network=shipped_fusion)
