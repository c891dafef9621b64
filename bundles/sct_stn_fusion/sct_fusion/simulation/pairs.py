"""Today's patient, the CBCT of them, and the planning CT of another day."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

from cbctkit.errors import InputError
from cbctkit.geometry import Alignment, Grid, transform_points
from cbctkit.images import AIR_HU, Volume, resample
from sct_fusion.preparation import box_round
from sct_fusion.simulation.anatomy import Day, random_deformation
from sct_fusion.simulation.fields import random_voxel
from sct_fusion.simulation.scanner import Protocol, scan_patient

BRIGHTEST_HU = 3071.0  # where a CT scanner's scale ends
_END_MM = 40.0  # the first and last slices are repeated this far, so that slanted rays stay in the patient


@dataclass(frozen=True, eq=False)
class SimulatedPair:
    """`truth` is today's patient in HU, on the CBCT's lattice. `to_today` maps planning CT points to CBCT points."""

    cbct: Volume
    planning_ct: Volume
    truth: Volume
    to_today: Alignment

    @property
    def alignment(self) -> Alignment:
        """The true map from CBCT points to planning CT points."""
        grid = self.cbct.grid.with_spacing(5)
        points = grid.points()
        moved = transform_points(self.to_today.matrix, self.to_today.inverse_points(points))
        return Alignment(np.linalg.inv(self.to_today.matrix), (moved - points).movedim(-1, 0), grid)


def posed(rng: np.random.Generator, ct: Volume, protocol: Protocol, *, augment: bool = False) -> Volume:
    """`ct` (HU) with a point in the patient at the origin. `augment` also mirrors, turns and scales the patient."""
    voxel = random_voxel(rng, ct.data > -200)
    if voxel is None:
        raise InputError("A CT shows no patient. Check that the files are CTs in HU.")
    place = ct.grid.voxel_to_world[:3] @ np.append(voxel, 1)
    tissue = (ct.data[::4, ::4, ::4] > -200).nonzero().double().mean(dim=0).numpy()
    middle = ct.grid.voxel_to_world[:3] @ np.append(4 * tissue, 1)
    place[:2] += (middle - place)[:2] * (0.55 if protocol.diameter_mm < 350 else 0.85)
    slack_mm = max(np.ptp(ct.grid.corners_mm[:, 2]) - protocol.height_mm, 0) / 2
    place[2] = ct.grid.center_mm[2] + rng.uniform(-slack_mm, slack_mm)
    pose = np.eye(4)
    if augment:
        stretch = rng.uniform(0.85, 1.12) * rng.uniform(0.94, 1.06, 3) * (int(rng.choice([-1, 1])), 1, 1)
        pose[:3, :3] = Rotation.from_euler("z", rng.normal(0, 8), degrees=True).as_matrix() * stretch
    pose[:3, 3] = -pose[:3, :3] @ place
    axis = int(np.abs(ct.grid.voxel_to_world[2, :3] / ct.grid.spacing_mm).argmax())
    ends = np.ceil(_END_MM / ct.grid.spacing_mm).astype(int) * (np.arange(3) == axis)
    data = F.pad(ct.data[None], np.repeat(ends[::-1], 2).tolist(), mode="replicate")[0]
    return Volume(data.clamp(min=AIR_HU), ct.grid.padded(ends, ends).moved(pose), "HU")


def slab(patient: Volume, protocol: Protocol, margin_mm: float) -> Grid:
    """The CBCT's lattice over the patient's width, and over the field's height with a margin."""
    reach_mm = protocol.height_mm / 2 + margin_mm
    solid = patient.data[::4, ::4, ::4] > -700
    points = transform_points(patient.grid.voxel_to_world, 4.0 * solid.nonzero()).numpy()
    box = np.stack([points.min(axis=0) - 20, points.max(axis=0) + 20]).clip(
        patient.grid.corners_mm.min(axis=0), patient.grid.corners_mm.max(axis=0)
    )
    box[:, 2] = box[:, 2].clip(-reach_mm, reach_mm)
    return box_round(protocol.grid, box)


def another_day(
    rng: np.random.Generator, patient: Volume, grid: Grid, region: torch.Tensor, *, change: bool, filling: bool = False
) -> tuple[Volume, Alignment]:
    """`patient` deformed onto `grid`, and the map back. With `change`, the anatomy differs too, mostly in `region`."""
    coarse = resample(patient, grid.with_spacing(5), antialias=False)
    back = random_deformation(rng, coarse, rng.uniform(0.3, 1.5) if change else rng.uniform(0, 0.5), filling=filling)
    ct = resample(patient, grid, back, antialias=False)
    if change:
        day = Day(rng, ct, region)
        day.change_at_random()
        ct = day.volume
    return ct.with_data(ct.data.clamp(AIR_HU, BRIGHTEST_HU)), back


def simulate_pair(
    rng: np.random.Generator,
    patient: Volume,
    protocol: Protocol,
    *,
    change: bool = True,
    margin_mm: float = np.inf,
    filling: bool = False,
) -> SimulatedPair:
    """A pair from a `posed` patient. The planning CT reaches `margin_mm` beyond the field, and has its own frame."""
    grid = slab(patient, protocol, 6 + 0.25 * protocol.height_mm * protocol.diameter_mm / 460)
    today, later = resample(patient, grid, antialias=False), None
    if change:
        day = Day(rng, today, protocol.field(grid))
        day.change_at_random()
        today = day.volume.with_data(day.hu.clone())
        if rng.random() < 0.3:  # gas that moves during the scan leaves streaks
            day.stir_gas()
            later = day.volume
    cbct = scan_patient(rng, today, protocol, later)
    planned = slab(patient, protocol, margin_mm).with_spacing(np.multiply(protocol.voxel_mm, rng.uniform(0.95, 1.1)))
    planning_ct, back = another_day(rng, patient, planned, protocol.field(planned), change=change, filling=filling)
    couch = np.eye(4)
    couch[:3, :3] = Rotation.from_rotvec(rng.normal(0, 2.5, 3), degrees=True).as_matrix()
    couch[:3, 3] = rng.uniform(-100, 100, 3)
    assert back.displacement is not None and back.grid is not None
    turned = torch.tensordot(back.displacement.new_tensor(couch[:3, :3]), back.displacement, 1)
    return SimulatedPair(
        cbct,
        Volume(planning_ct.data, planned.moved(couch), "HU"),
        today.with_data(today.data.clamp(AIR_HU, BRIGHTEST_HU)),
        Alignment(np.linalg.inv(couch), turned, back.grid.moved(couch)),
    )
