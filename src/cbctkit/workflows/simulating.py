"""From a volume or mesh on disk to a folder with its simulated scan."""

from pathlib import Path
from typing import Any

from cbctkit.images import Scan, Volume
from cbctkit.io import output_folder, read_volume, write_scan, write_volume
from cbctkit.io.limits import existing
from cbctkit.simulation import MESH_SUFFIXES, simulate
from cbctkit.workflows.devices import select_device

SIMULATION_FILES = ("projections.mha", "geometry.xml", "truth.nii.gz")


def simulate_files(
    source: str | Path, output_dir: str | Path, *, overwrite: bool = False, device: str | None = None, **options: Any
) -> None:
    """Write `SIMULATION_FILES` for a mesh, or for a volume in HU or 1/mm. `options` are those of `simulate`."""
    source = existing(source)
    with output_folder(output_dir, overwrite=overwrite, names=SIMULATION_FILES, inputs=[source]) as folder:
        scanned = (
            source if source.suffix.lower() in MESH_SUFFIXES else _read_attenuation(source).to(select_device(device))
        )
        write_simulation(*simulate(scanned, **options), folder)


def write_simulation(scan: Scan, truth: Volume, folder: Path) -> None:
    projections, geometry, truth_file = (folder / name for name in SIMULATION_FILES)
    write_scan(scan, projections, geometry)
    write_volume(truth, truth_file)


def _read_attenuation(path: Path) -> Volume:
    volume = read_volume(path)
    return read_volume(path, unit="1/mm") if volume.unit == "arbitrary" else volume
