"""Pairs to train on, as the network would meet them."""

from dataclasses import replace

import numpy as np
import torch

from cbctkit.geometry import Alignment
from cbctkit.images import AIR_HU, Volume, resample, smooth
from cbctkit.simulation.shapes import log_uniform
from cbctkit.workflows.pool import Draw, Example
from sct_fusion.cases import load_case
from sct_fusion.filters import grown
from sct_fusion.preparation import WorkingCbct, working_cbct, working_pair
from sct_fusion.registration import deform, pyramid, refine, register
from sct_fusion.simulation import Protocol, another_day, draw_protocol, posed, simulate_pair
from sct_fusion.simulation.pairs import BRIGHTEST_HU

_COARSE_SHARE = 0.12
_CHANGED_HU = 250.0
_CHANGED_WEIGHT = 2.0  # added to the weight 1; without it the network learns to copy the planning CT
LAYERS = ("rough", "corrected", "ct", "field", "has_ct", "truth", "weight", "blind")


@torch.no_grad()
def make_examples(draw: Draw) -> list[Example]:
    """The `LAYERS` of one pair. Its notes are voxels (n, 3) to centre patches on: in the patient, and often changed.

    A case with only a CT is simulated. In one with a CBCT too, the registered CT is the truth wherever the two agree.
    """
    rng = np.random.default_rng(draw.seed)
    cbct, ct = load_case(draw.sources[int(rng.integers(len(draw.sources)))])
    layers = _simulated(rng, ct) if cbct is None else _measured(rng, cbct, ct)
    layer = dict(zip(LAYERS, layers.numpy(), strict=True))
    centers = [np.array([layers.shape[1:]]) // 2]
    for mask, count in (layer["weight"] > 1, 30), ((layer["weight"] > 0) & (layer["truth"] > -900), 70):
        centers += [rng.choice(np.argwhere(mask), count)] if mask.any() else []
    return [Example(layers, np.concatenate(centers))]


def _simulated(rng: np.random.Generator, ct: Volume) -> torch.Tensor:
    """The `LAYERS` of a pair that went through the real pipeline, but for the search for a starting pose."""
    protocol = _protocol(rng, ct)
    margin_mm = rng.uniform(-20, 0) if rng.random() < 0.15 else 20.0
    patient = posed(rng, ct, protocol, augment=True)
    pair = simulate_pair(
        rng, patient, protocol, change=rng.random() < 0.88, margin_mm=margin_mm, filling=rng.random() < 0.4
    )
    cbct = working_cbct(pair.cbct)
    truth, planning_ct = resample(pair.truth, cbct.grid).data, pair.planning_ct
    if rng.random() < 0.15:  # a second scan has noise of its own
        noise = smooth(torch.from_numpy(rng.normal(0, rng.uniform(10, 50), planning_ct.grid.shape)).float(), 0.5)
        planning_ct = planning_ct.with_data((planning_ct.data + noise * (planning_ct.data > -900)).clamp(min=AIR_HU))
    return _layers(rng, cbct, planning_ct, np.linalg.inv(pair.to_today.matrix), truth, cbct.field)


def _protocol(rng: np.random.Generator, ct: Volume) -> Protocol:
    """A short field, which is quick to simulate. Some are coarse scans of the whole body, as in research."""
    protocol = draw_protocol(rng, height_mm=min(rng.uniform(75, 115), float(np.ptp(ct.grid.corners_mm[:, 2]))))
    if rng.random() > _COARSE_SHARE:
        return protocol
    voxel_mm, views = rng.uniform(3.2, 4.6), round(log_uniform(rng, 24, 150))
    protocol = replace(protocol, voxel_mm=(voxel_mm, voxel_mm, voxel_mm), pixel_mm=voxel_mm * rng.uniform(0.6, 1))
    return replace(protocol, orbit="circle", views=views, diameter_mm=rng.uniform(380, 520))


def _measured(rng: np.random.Generator, measured: Volume, ct: Volume) -> torch.Tensor:
    """The `LAYERS` of a real pair. Its planning CT is simulated, or the truth would be among the inputs."""
    cbct = working_cbct(measured)
    pair = working_pair(cbct, ct, register(cbct.image, cbct.field_volume, ct)[0])
    trusted = cbct.field & pair.has_ct & ~grown(smooth(pair.corrected - pair.ct, 1.0).abs() > _CHANGED_HU)
    planning_ct, _ = another_day(rng, cbct.image.with_data(pair.ct), cbct.grid, cbct.field, change=True)
    return _layers(rng, cbct, planning_ct, np.eye(4), pair.ct.clamp(max=BRIGHTEST_HU), trusted)


def _layers(
    rng: np.random.Generator,
    cbct: WorkingCbct,
    planning_ct: Volume,
    start: np.ndarray,
    truth: torch.Tensor,
    trusted: torch.Tensor,
) -> torch.Tensor:
    levels = pyramid(cbct.image, cbct.field_volume, planning_ct)
    depth = rng.choice(5, p=[0.03, 0.03, 0.06, 0.23, 0.65])  # registrations that stop early leave larger errors
    matrix = refine(levels[1], start, steps=4)
    pair = working_pair(cbct, planning_ct, deform(levels[:depth], matrix) if depth else Alignment(matrix))
    changed = pair.has_ct & ((truth - pair.ct).abs() > _CHANGED_HU)
    weight = trusted * (1 + _CHANGED_WEIGHT * changed)
    blind = working_pair(cbct, None, None).corrected
    return torch.cat([pair.channels, torch.stack([truth, weight, blind])]).half()
