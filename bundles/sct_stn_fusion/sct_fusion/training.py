"""Training data for the fusion network, and its loss."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from cbctkit.geometry import Alignment
from cbctkit.images import AIR_HU, Volume, resample, smooth
from sct_fusion.cases import load_case
from sct_fusion.filters import grown
from sct_fusion.preparation import WorkingCbct, working_cbct, working_pair
from sct_fusion.registration import deform, pyramid, refine, register
from sct_fusion.simulation import another_day, draw_protocol, posed, simulate_pair
from sct_fusion.simulation.fields import random_voxel
from sct_fusion.simulation.pairs import BRIGHTEST_HU

PATCH = (48, 48, 32)
_CHANGED_HU = 250.0
_CHANGED_WEIGHT = 2.0  # added to the weight 1; without it the network learns to copy the planning CT
_LAYERS = ("rough", "corrected", "ct", "field", "has_ct", "truth", "weight", "blind")


class Patches(torch.utils.data.Dataset):
    """`length` random patches from a pool of pairs, which gets a new pair after every `reuse` patches.

    `data` holds cases for `load_case`. A case with only a CT is simulated. In one with a CBCT too, the registered CT is
    the truth wherever the two agree. With `reuse=None` the pool is filled once and kept, as validation needs.
    """

    def __init__(self, data: Sequence[Any], length: int, *, pool: int = 48, reuse: int | None = 100) -> None:
        self.data, self.length, self.reuse = data, length, reuse
        self.pool: deque[torch.Tensor] = deque(maxlen=pool)
        self.served = 0

    def __len__(self) -> int:
        return self.length if len(self.data) else 0

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        seed, full = np.random.randint(2**31), len(self.pool) == self.pool.maxlen
        rng = np.random.default_rng([seed, 0])
        if self.reuse is None:
            while len(self.pool) != self.pool.maxlen:
                self.pool.append(self._example(rng))
        elif self.served % (self.reuse if full else self.reuse // 4 + 1) == 0:
            self.pool.append(self._example(rng))
        self.served += 1
        rng = np.random.default_rng([seed, 1])
        return _patch(rng, self.pool[rng.integers(len(self.pool))])

    def _example(self, rng: np.random.Generator) -> torch.Tensor:
        cbct, ct = load_case(self.data[int(rng.integers(len(self.data)))])
        with torch.no_grad():
            return simulated_example(rng, ct) if cbct is None else measured_example(rng, cbct, ct)


def simulated_example(rng: np.random.Generator, ct: Volume) -> torch.Tensor:
    """The `_LAYERS` of a pair that went through the real pipeline, but for the search for a starting pose."""
    protocol = draw_protocol(rng, height_mm=min(rng.uniform(75, 115), float(np.ptp(ct.grid.corners_mm[:, 2]))))
    margin_mm = rng.uniform(-20, 0) if rng.random() < 0.15 else 20.0
    patient = posed(rng, ct, protocol, augment=True)
    pair = simulate_pair(
        rng, patient, protocol, change=rng.random() < 0.88, margin_mm=margin_mm, filling=rng.random() < 0.4
    )
    cbct = working_cbct(pair.cbct)
    truth = resample(pair.truth, cbct.grid).data
    return _example(rng, cbct, pair.planning_ct, np.linalg.inv(pair.to_today.matrix), truth, cbct.field)


def measured_example(rng: np.random.Generator, measured: Volume, ct: Volume) -> torch.Tensor:
    """The `_LAYERS` of a real pair. Its planning CT is simulated, or the truth would be among the inputs."""
    cbct = working_cbct(measured)
    pair = working_pair(cbct, ct, register(cbct.image, cbct.field_volume, ct)[0])
    trusted = cbct.field & pair.has_ct & ~grown(smooth(pair.corrected - pair.ct, 1.0).abs() > _CHANGED_HU)
    planning_ct, _ = another_day(rng, cbct.image.with_data(pair.ct), cbct.grid, cbct.field, change=True)
    return _example(rng, cbct, planning_ct, np.eye(4), pair.ct.clamp(max=BRIGHTEST_HU), trusted)


def _example(
    rng: np.random.Generator,
    cbct: WorkingCbct,
    planning_ct: Volume,
    start: np.ndarray,
    truth: torch.Tensor,
    trusted: torch.Tensor,
) -> torch.Tensor:
    levels = pyramid(cbct.image, cbct.field_volume, planning_ct)
    depth = rng.choice(5, p=[0.05, 0.05, 0.08, 0.17, 0.65])  # registrations that stop early leave larger errors
    matrix = refine(levels[1], start, steps=4)
    pair = working_pair(cbct, planning_ct, deform(levels[:depth], matrix) if depth else Alignment(matrix))
    changed = pair.has_ct & ((truth - pair.ct).abs() > _CHANGED_HU)
    weight = trusted * (1 + _CHANGED_WEIGHT * changed)
    blind = working_pair(cbct, None, None).corrected
    return torch.cat([pair.channels, torch.stack([truth, weight, blind])]).half()


def _patch(rng: np.random.Generator, example: torch.Tensor) -> dict[str, torch.Tensor]:
    """A patch in the patient, often round a change; mirrored at random, and at times without its planning CT."""
    layer = dict(zip(_LAYERS, example[:, ::2, ::2, ::2], strict=True))
    places = layer["weight"] > 1 if rng.random() < 0.3 else (layer["weight"] > 0) & (layer["truth"] > -900)
    voxel = random_voxel(rng, places)
    shape = np.array(example.shape[1:])
    center = shape // 2 if voxel is None else 2 * voxel + rng.integers(-12, 13, 3)
    first = (center - np.array(PATCH) // 2).clip(0, np.maximum(shape - PATCH, 0))
    patch = example[:, *map(slice, first, first + PATCH)].float()
    lacking = np.subtract(PATCH, patch.shape[1:])
    patch = F.pad(patch, [side for count in lacking[::-1] for side in (0, int(count))], mode="replicate")
    patch = patch.flip([axis for axis in (1, 2, 3) if rng.random() < 0.5])
    layer = dict(zip(_LAYERS, patch.transpose(1, 2) if rng.random() < 0.5 else patch, strict=True))
    if rng.random() < 0.1:
        nothing = torch.zeros(PATCH)
        layer |= {"corrected": layer["blind"], "ct": nothing + AIR_HU, "has_ct": nothing}
        layer["weight"] = layer["weight"].clamp(max=1)
    images = torch.stack([layer[name] for name in _LAYERS[:5]])
    return {"images": images, "truth": layer["truth"], "weight": layer["weight"]}


def objective(network: torch.nn.Module, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Weighted absolute error in units of 100 HU; and plain errors in HU, for the log."""
    truth, weight, corrected = batch["truth"], batch["weight"], batch["images"][:, 1]
    hu = network(batch["images"])[:, 0]
    hu = torch.where(truth < AIR_HU + 5, hu.clamp(min=AIR_HU), hu)
    error = (hu - truth).abs()
    body = (weight > 0) & (truth > -900)
    return {
        "loss": (weight * error).mean() / 100,
        "mae": error.detach()[body].mean(),
        "mae_changed": error.detach()[weight > 1].mean(),
        "mae_corrected_cbct": (corrected - truth)[body].abs().mean(),
    }
