"""Seconds and peak memory of both learned methods on a GPU, with their inputs and weights already there."""

from pathlib import Path

import torch
from interface_cases import CLINICAL_CBCT, CLINICAL_CT, make_pair
from stopwatch import seconds

from cbctkit.geometry import Grid, Scanner, make_orbit
from cbctkit.images import resample
from cbctkit.metrics import psnr
from cbctkit.simulation import Physics, acquire, torso_phantom
from cbctkit.workflows import load_weights
from sct_fusion.methods import synthesize
from sct_fusion.network import FusionNetwork
from trajectory_recon.network import UnrolledNetwork

_BUNDLES = Path(__file__).parents[2] / "bundles"


def report(job: str, time_s: float, remark: str) -> None:
    print(f"| {job} | {time_s:.2f} | {torch.cuda.max_memory_allocated() / 1e9:.1f} | {remark} |", flush=True)


def time_reconstruction(size: int, repeats: int) -> None:
    network = load_weights(UnrolledNetwork(), _BUNDLES / "trajectory_cbct_recon/models/model.pt").cuda()
    grid, views, pixels = Grid.centered(size, 384 / size), size * 45 // 32, size * 3 // 2
    truth = torso_phantom(Grid.centered(128, 3.0)).to("cuda").to_attenuation()
    truth = resample(truth, grid)
    scan = acquire(truth, make_orbit("circle", Scanner((pixels, pixels), 576 / size), views), Physics(1e5))
    torch.cuda.reset_peak_memory_stats()
    results = []
    time_s = seconds(lambda: results.append(network.reconstruct(scan, grid).data), repeats)
    report(f"{size}³ from {views} × {pixels}²", time_s, f"{psnr(results[-1], truth.data, data_range=0.06):.1f} dB")


def time_synthesis() -> None:
    network = load_weights(FusionNetwork(), _BUNDLES / "sct_stn_fusion/models/model.pt").cuda()
    cbct, planning_ct = (image.to("cuda") for image in make_pair(CLINICAL_CBCT, CLINICAL_CT).values())
    torch.cuda.reset_peak_memory_stats()
    timings = []
    time_s = seconds(lambda: timings.append(synthesize(cbct, planning_ct, network=network).timings))
    report("a pair of 512 × 512 × 200", time_s, ", ".join(f"{stage} {s:.2f}" for stage, s in timings[-1].items()))


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}\n\n| job | seconds | GB | |\n|---|---|---|---|")
    time_reconstruction(256, repeats=3)
    time_synthesis()
    time_reconstruction(512, repeats=1)
