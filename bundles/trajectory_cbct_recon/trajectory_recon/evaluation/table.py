"""The list of cases, and the table that sets the network against the best TV of each setting."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cbctkit.errors import require_choice
from cbctkit.workflows.evaluation import markdown_table, summarize
from cbctkit.workflows.runs import Row
from trajectory_recon.evaluation import experiments
from trajectory_recon.evaluation.rivals import Rivals
from trajectory_recon.paper.protocol import Protocol
from trajectory_recon.sources import Source, is_mesh, name_of

EXPERIMENTS = (*experiments.SETTINGS, "lesions", "calibration", "objects", "measured")
_HEADLINES = {"unused_views_rms": min, "mse": min, "psnr": max}  # the first that a setting has picks its best TV


@dataclass(frozen=True)
class Case:
    name: str
    setting: str
    run: Callable[[Rivals], Iterator[Row]]


def make_cases(
    sources: Sequence[Source],
    *,
    settings: str | Sequence[str] | None,
    width: int,
    protocol: Protocol,
    objects: int,
    measured_dir: str | None,
) -> list[Case]:
    """The cases of the chosen `settings`, by default of all `EXPERIMENTS`."""
    chosen = settings.split(",") if isinstance(settings, str) else settings or EXPERIMENTS
    on_cts = {name: partial(experiments.simulated, setting=name) for name in experiments.SETTINGS}
    on_cts |= {"lesions": partial(experiments.lesions), "calibration": partial(experiments.miscalibrated)}
    cases = []
    for setting in chosen:
        require_choice("setting", setting, EXPERIMENTS)
        if setting in on_cts:
            cts = [source for source in sources if not is_mesh(source)]
            cases += [Case(name_of(ct), setting, partial(on_cts[setting], source=ct, width=width)) for ct in cts]
        elif setting == "objects":
            on_object = partial(experiments.objects, protocol=protocol)
            cases += [Case(f"object {seed}", setting, partial(on_object, seed=seed)) for seed in range(objects)]
        elif measured_dir is not None:
            on_scan = partial(experiments.measured, folder=Path(measured_dir), width=4 * width // 3)
            cases += [Case("scan", f"measured, {views} views", partial(on_scan, views=views)) for views in (30, 60)]
    return cases


def score(case: Case, rivals: Rivals) -> list[Row]:
    return [{"case": case.name, "setting": case.setting, **row} for row in case.run(rivals)]


def write_comparison(rows: list[Row], folder: Path) -> None:
    """comparison.md: the summary with, for each setting, only the TV weight that did best on these very cases."""
    by_setting = defaultdict(list)
    for row in summarize(rows):
        by_setting[row["setting"]].append(row)
    kept = []
    for group in by_setting.values():
        tvs = [row for row in group if str(row["method"]).startswith("tv ")]
        key = next(key for key in _HEADLINES if key in group[0])
        best = _HEADLINES[key](tvs, key=lambda row: row[key], default=None)
        kept += [row for row in group if row not in tvs or row is best]
    (folder / "comparison.md").write_text(markdown_table(kept), encoding="utf-8")
