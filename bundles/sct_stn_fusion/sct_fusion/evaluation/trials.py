"""The test cases: what each method is given, and what its result is scored against."""

import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from cbctkit.geometry import Alignment, Grid
from cbctkit.images import Volume, resample
from sct_fusion.cases import Source, find_cases, load_case, name_of, patient_of
from sct_fusion.evaluation.contours import paired_structures
from sct_fusion.evaluation.scores import MeasuredReference, Reference
from sct_fusion.paper import protocol as paper
from sct_fusion.paper.layouts import Case
from sct_fusion.simulation import Protocol, draw_protocol, posed, scan_patient, simulate_pair
from sct_fusion.simulation.pairs import BRIGHTEST_HU, slab

_FIELD_HEIGHT_MM = 160.0


@dataclass(frozen=True, eq=False)
class Problem:
    """`start` is the rigid 4×4 map that rivals without a search of their own are given; `None` stands for ours."""

    cbct: Volume
    planning_ct: Volume
    reference: Reference | MeasuredReference
    start: np.ndarray | None = field(default_factory=lambda: np.eye(4))
    affine: bool = False


@dataclass(frozen=True)
class Trial:
    """One `case` in one `setting`. `other` is the same patient on another day, and `draw` numbers the repeats."""

    setting: str
    case: Source
    draw: int = 0
    other: Source | None = None
    protocol: paper.Protocol | None = None

    @property
    def name(self) -> str:
        return f"{name_of(self.case)} {self.draw + 1}"

    def problem(self) -> Problem:
        """The same on every call."""
        if self.protocol is not None:
            return _paper_problem(self.case, self.protocol)
        cbct, ct = load_case(self.case)
        if cbct is not None:
            assert isinstance(self.case, Case)
            return Problem(cbct, ct, MeasuredReference(cbct, ct, paired_structures(self.case)))
        rng = np.random.default_rng(zlib.crc32(f"{self.setting} {self.name}".encode()))
        protocol = draw_protocol(rng, min(_FIELD_HEIGHT_MM, float(np.ptp(ct.grid.corners_mm[:, 2]))))
        patient = posed(rng, ct, protocol)
        if self.other is not None:
            return _real_change_problem(rng, patient, protocol, load_case(self.other)[1])
        pair = simulate_pair(rng, patient, protocol)
        truth, alignment = resample(pair.truth, protocol.grid), pair.alignment
        reference = Reference(truth, protocol.field(protocol.grid), pair.planning_ct, alignment)
        return Problem(pair.cbct, pair.planning_ct, reference, alignment.matrix)


def plan_trials(
    cases: Sequence[Source],
    *,
    draws: int = 2,
    alphas: Sequence[float] = (),
    paper_voxel_mm: float | None = None,
    measured_dir: str | None = None,
) -> list[Trial]:
    """Trials of four kinds. A case with a CBCT, as in `measured_dir`, is scored as it is; the others are simulated.

    Each CT gets `draws` scans with changed anatomy, and one under the paper's protocol for each of `alphas`.
    Two CTs of one patient serve as each other's planning CT, `draws` times.
    """
    cases = [*cases, *(find_cases(measured_dir) if measured_dir else [])]
    measured = [case for case in cases if isinstance(case, Case) and case.cbct]
    cts = [case for case in cases if case not in measured]
    trials = [Trial("simulated change", case, draw) for case in cts for draw in range(draws)]
    for case, other in itertools.permutations(cts, 2):
        if patient_of(case) == patient_of(other):
            trials += [Trial("real change", case, draw, other) for draw in range(draws)]
    for alpha in np.atleast_1d(alphas).tolist():
        protocol = paper.Protocol(alpha_a=alpha, voxel_mm=paper_voxel_mm)
        trials += [Trial(f"paper's protocol, alpha_a {alpha:g}", case, protocol=protocol) for case in cts]
    return trials + [Trial("measured CBCT", case) for case in measured]


def _real_change_problem(rng: np.random.Generator, patient: Volume, protocol: Protocol, planning_ct: Volume) -> Problem:
    today = resample(patient, slab(patient, protocol, 50.0), antialias=False)
    truth = resample(today.with_data(today.data.clamp(max=BRIGHTEST_HU)), protocol.grid)
    return Problem(scan_patient(rng, today, protocol), planning_ct, Reference(truth, protocol.field(truth.grid)), None)


def _paper_problem(case: Source, protocol: paper.Protocol) -> Problem:
    assert isinstance(case, Case | int) and isinstance(protocol.views, int)
    sample = protocol.sample(paper.Subject(case, protocol.views))
    grid = Grid(sample["target"].shape[1:], sample["affine"].numpy())
    cbct, ct, truth = (Volume(sample[key][0], grid, "HU") for key in ("cbct", "ct", "target"))
    reference = Reference(truth, torch.ones(grid.shape, dtype=torch.bool), None, Alignment(sample["alignment"].numpy()))
    return Problem(cbct, ct, reference, affine=True)
