"""Writes the inputs of `measure_interfaces.py` into a folder, each with the seconds that it takes in memory."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stopwatch import seconds

from cbctkit import api
from cbctkit.geometry import Grid, Scanner, make_orbit
from cbctkit.images import Volume, resample
from cbctkit.io import write_dicom, write_scan, write_volume
from cbctkit.simulation import Physics, acquire, torso_phantom
from sct_fusion.simulation import Protocol

_PATIENT = Grid.centered((181, 133, 101), 2.0)
CLINICAL_CBCT = Grid.centered((512, 512, 200), (0.52, 0.52, 1))
CLINICAL_CT = Grid.centered((512, 512, 100), (0.98, 0.98, 2))


def write_scan_case(folder: Path, views: int, scanner: Scanner) -> Callable[[], object]:
    orbit = make_orbit("wobble", scanner, views, amplitude_deg=30)
    scan = acquire(torso_phantom(_PATIENT), orbit, Physics(1e5))
    write_scan(scan, folder / "projections.mha", folder / "geometry.xml")
    return partial(api.reconstruct, scan)


def make_pair(cbct_grid: Grid, ct_grid: Grid) -> dict[str, Volume]:
    today, planned = (torso_phantom(_PATIENT, day=day) for day in (1, 0))
    shaded = (0.9 * resample(today, cbct_grid).data - 100).masked_fill(~Protocol(height_mm=200).field(cbct_grid), -1000)
    return {"cbct": Volume(shaded, cbct_grid, "HU"), "planning_ct": resample(planned, ct_grid)}


def write_pair_case(folder: Path, cbct_grid: Grid, ct_grid: Grid) -> Callable[[], object]:
    images = make_pair(cbct_grid, ct_grid)
    for role, image in images.items():
        write_dicom(folder / role, image, None)
        write_volume(image, folder.with_name(f"{folder.name} {role}.nii.gz"))
    return partial(api.synthesize, *images.values())


CASES = {
    "40 views of 53 × 79": partial(write_scan_case, views=40, scanner=Scanner((53, 79), 7.5)),
    "900 views of 81 × 121": partial(write_scan_case, views=900, scanner=Scanner((81, 121), 4.9)),
    "a pair of 131 × 131 × 53": partial(
        write_pair_case,
        cbct_grid=Grid.centered((131, 131, 53), (2.1, 2.1, 3)),
        ct_grid=Grid.centered((171, 171, 61), (2.3, 2.3, 3)),
    ),
    "a pair of 512 × 512 × 200": partial(write_pair_case, cbct_grid=CLINICAL_CBCT, ct_grid=CLINICAL_CT),
}

if __name__ == "__main__":
    for number, (name, write) in enumerate(CASES.items()):
        case = Path(sys.argv[1], name)
        case.mkdir()
        job = write(case)
        print(f"{name}\t{seconds(job, 1 if number % 2 else 2):.1f}", flush=True)  # the small cases warm up
