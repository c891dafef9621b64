"""CPU time and peak memory of the readers and writers, at a usual size and at ten times that."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from cbctkit.geometry import Grid, Scanner, make_orbit
from cbctkit.images import Scan, Volume
from cbctkit.io import open_scan, open_volume, write_dicom, write_scan, write_volume


def jobs(folder: Path, scale: int) -> dict[str, Callable[[], object]]:
    """100 slices of 256², and 200 views of 192 × 256, times `scale`."""
    grid = Grid.centered((256, 256, 100 * scale), 1)
    volume = Volume(torch.rand(grid.shape) * 2000 - 1000, grid, "HU")
    trajectory = make_orbit("circle", Scanner(), 200 * scale)
    scan = Scan(torch.rand(trajectory.shape) + 2, trajectory)
    np.save(folder / "counts.npy", (5e4 * torch.exp(-scan.data)).numpy().astype(np.uint16))
    return {
        "write NIfTI": lambda: write_volume(volume, folder / "v.nii.gz"),
        "read NIfTI": lambda: open_volume(folder / "v.nii.gz"),
        "write DICOM": lambda: write_dicom(tempfile.mkdtemp(dir=folder), volume, None),
        "read DICOM": lambda: open_volume(next(folder.glob("*/ct"))),
        "write MHA and XML": lambda: write_scan(scan, folder / "p.mha", folder / "g.xml"),
        "read MHA and XML": lambda: open_scan(folder / "p.mha", folder / "g.xml"),
        "read counts": lambda: open_scan(folder / "counts.npy", folder / "g.xml", air=5e4, pixel_mm=2.4),
    }


def resident_mib(field: str) -> float:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def measured(job: Callable[[], object]) -> str:
    """Linux only: it can reset a process's peak memory."""
    Path("/proc/self/clear_refs").write_text("5")
    before, started = resident_mib("VmRSS"), time.process_time()
    job()
    return f"{time.process_time() - started:.2f} s, {resident_mib('VmHWM') - before:.0f} MiB"


def main() -> None:
    torch.set_num_threads(1)
    results: dict[str, list[str]] = {}
    for scale in (1, 1, 10):  # the first pass pays for imports
        with tempfile.TemporaryDirectory() as folder:
            for name, job in jobs(Path(folder), scale).items():
                results.setdefault(name, []).append(measured(job))
    print("| Job | Usual | Ten times |\n|---|---|---|")
    for name, (_, usual, large) in results.items():
        print(f"| {name} | {usual} | {large} |")


if __name__ == "__main__":
    main()
