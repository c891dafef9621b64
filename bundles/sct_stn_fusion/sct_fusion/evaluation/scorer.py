"""Runs every method on a trial."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from cbctkit.errors import InputError
from cbctkit.geometry import Alignment
from cbctkit.images import Volume, resample
from cbctkit.workflows.runs import Row
from cbctkit.workflows.weights import load_weights
from sct_fusion.evaluation.elastix import elastix
from sct_fusion.evaluation.trials import Problem, Trial
from sct_fusion.methods import METHODS, synthesize
from sct_fusion.paper.network import PaperNetwork
from sct_fusion.preparation import working_cbct
from sct_fusion.registration import register

# A method's name, its image, its alignment if it has one, and further figures.
Outcome = tuple[str, Volume, Alignment | None, dict[str, float]]


@dataclass(frozen=True)
class Scorer:
    """Rows of scores for our methods; for elastix if asked; and for `paper_mm_stn` if its `paper_weights` are given.

    A pair that our registration refuses has only the score "refused". Times are CPU seconds of this process.
    """

    network: Any
    device: torch.device | str = "cpu"
    elastix: bool = False
    paper_weights: str | None = None

    def __call__(self, trial: Trial) -> list[Row]:
        problem, labels = trial.problem(), {"case": trial.name, "setting": trial.setting}
        try:
            ours = list(self._ours(problem))
        except InputError:
            ours = []
        rows: list[Row] = [] if ours else [labels | {"method": "learned", "refused": 1.0}]
        start = problem.start if problem.start is not None or not ours else getattr(ours[0][2], "matrix", None)
        for method, volume, alignment, figures in [
            *ours,
            *self._rivals(problem, np.eye(4) if start is None else start),
        ]:
            rows.append(labels | {"method": method} | problem.reference.scores(volume.to("cpu"), alignment) | figures)
        return rows

    def _ours(self, problem: Problem) -> Iterator[Outcome]:
        cbct, ct, network = (
            problem.cbct.to(self.device),
            problem.planning_ct.to(self.device),
            self.network.to(self.device),
        )
        working, start = working_cbct(cbct), time.process_time()
        alignment, match = register(working.image, working.field_volume, ct, affine=problem.affine)
        figures = {"registration_s": time.process_time() - start, "match": match.value or 0.0}
        for method in METHODS:
            start = time.process_time()
            volume = synthesize(cbct, ct, method=method, network=network, alignment=alignment).volume
            seconds = figures["registration_s"] + time.process_time() - start
            yield method, volume, alignment, figures | {"total_s": seconds}
        linear = Alignment(alignment.matrix)
        yield "affine CT" if problem.affine else "rigid CT", resample(ct, cbct.grid, linear), linear, {}
        yield "learned, no planning CT", synthesize(cbct, network=network).volume, None, {}

    def _rivals(self, problem: Problem, start: np.ndarray) -> Iterator[Outcome]:
        cbct, ct = problem.cbct, replace(problem.planning_ct, grid=problem.planning_ct.grid.moved(np.linalg.inv(start)))
        if self.elastix and not problem.affine:
            found, seconds = elastix(cbct, ct)
            yield "elastix", resample(ct, cbct.grid, found), replace(found, matrix=start), {"registration_s": seconds}
        if self.paper_weights:
            network = load_weights(PaperNetwork("paper_mm_stn"), self.paper_weights).to(self.device)
            yield "paper_mm_stn", network.synthesize(cbct.to(self.device), ct.to(self.device)), None, {}
