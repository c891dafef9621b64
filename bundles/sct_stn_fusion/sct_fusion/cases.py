"""The patients that training and evaluation use."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cbctkit.images import Volume
from cbctkit.simulation import torso_phantom
from sct_fusion.paper import layouts
from sct_fusion.paper.layouts import Case

# Files; the seed of a built-in phantom; or MONAI Label's record, whose "image" is a CBCT and whose "label" is its CT.
Source = Case | int | Mapping[str, str]


def find_cases(dataset_dir: str | None, phantoms: Sequence[int] = range(100, 108)) -> list[Source]:
    """The cases of any layout that `layouts.find_cases` knows, or without a folder the seeds `phantoms`."""
    if dataset_dir is None:
        print("No --dataset_dir was given, so the built-in phantoms are used.")
        return list(phantoms)
    return list(layouts.find_cases(dataset_dir))


def split(cases: Sequence[Source], part: str) -> list[Source]:
    """The last tenth of the patients is for "validation", and the rest for "training". A single patient trains."""
    patients = list(dict.fromkeys(map(patient_of, cases)))
    held_out = patients[1:][-max(len(patients) // 10, 1) :]
    return [case for case in cases if (patient_of(case) in held_out) == (part == "validation")]


def name_of(case: Source) -> str:
    return f"phantom {case}" if isinstance(case, int) else _files(case).name


def patient_of(case: Source) -> str:
    return name_of(case) if isinstance(case, int) else _files(case).patient


def load_case(case: Source) -> tuple[Volume | None, Volume]:
    """The CBCT, if there is one, and the CT in HU."""
    return (None, torso_phantom(seed=case)) if isinstance(case, int) else _files(case).load()


def _files(case: Case | Mapping[str, str]) -> Case:
    if isinstance(case, Case):
        return case
    return Case(Path(case["image"]).name, str(case["label"]), Path(case["label"]), Path(case["image"]))
