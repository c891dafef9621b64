"""Time, peak memory and error of `cbctkit reconstruct` on a large simulated scan. It needs about 3 GB of disk."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from cbctkit.geometry import Grid, Scanner, make_orbit
from cbctkit.images import resample
from cbctkit.io import read_volume, write_scan, write_volume
from cbctkit.metrics import psnr
from cbctkit.simulation import Physics, acquire, torso_phantom

_BOX_MM = 360.0


def write_case(size: int, folder: Path) -> None:
    """`size`³ voxels, and a detector and a count of views that are 768² and 720 at a size of 512."""
    phantom = torso_phantom(Grid.centered(size // 2, 2 * _BOX_MM / size)).to_attenuation()
    scanner = Scanner((size * 3 // 2,) * 2, 2.25 * _BOX_MM / size)
    scan = acquire(phantom, make_orbit("circle", scanner, size * 45 // 32), Physics(1e5))
    write_scan(scan, folder / "scan.mha", folder / "geometry.xml")
    write_volume(resample(phantom, phantom.grid.resized(size)), folder / "truth.nii")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512)
    options, passed_on = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_case(options.size, folder)
        command = [
            str(Path(sys.executable).with_name("cbctkit")),
            "reconstruct",
            "scan.mha",
            "--geometry",
            "geometry.xml",
        ]
        start = time.perf_counter()
        subprocess.run([*command, "--like", "truth.nii", "--out", "out", *passed_on], cwd=folder, check=True)
        minutes = (time.perf_counter() - start) / 60
        found, truth = (read_volume(folder / file, unit="1/mm").data for file in ("out/volume.nii.gz", "truth.nii"))
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_gb, cpu_minutes = usage.ru_maxrss * 1024 / 1e9, (usage.ru_utime + usage.ru_stime) / 60
    score = psnr(found, truth, data_range=0.06)
    print(f"{torch.get_num_threads()} threads: {minutes:.1f} minutes ({cpu_minutes:.1f} of CPU)")
    print(f"{peak_gb:.1f} GB, {score:.1f} dB")


if __name__ == "__main__":
    main()
