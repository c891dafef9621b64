"""Draws FDK, TV and the learned method side by side, from a few views of a measured scan."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from cbctkit import api
from cbctkit.io import read_scan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path, help="a folder with projections.mha and geometry.xml")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--views", type=int, default=60)
    parser.add_argument("--voxel-mm", type=float)
    options = parser.parse_args()
    scan = read_scan(options.scan / "projections.mha", options.scan / "geometry.xml")
    few = scan[np.linspace(0, len(scan) - 1, options.views, endpoint=False).round().astype(int)]
    panels = {f"{name}, {len(few)} views": (few, name.lower()) for name in ("FDK", "TV", "Learned")}
    panels[f"FDK, all {len(scan)} views"] = scan, "fdk"

    volumes = {
        title: api.reconstruct(views, method=method, voxel_mm=options.voxel_mm).volume.data.cpu().numpy()
        for title, (views, method) in panels.items()
    }
    brightest = np.quantile(list(volumes.values())[-1], 0.999)
    figure = Figure(figsize=(12, 3.25), layout="constrained")
    for axes, (title, volume) in zip(figure.subplots(1, len(volumes)), volumes.items(), strict=True):
        axes.imshow(volume[:, volume.shape[1] // 2], "gray", vmin=-0.1 * brightest, vmax=brightest)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(options.picture, dpi=90)


if __name__ == "__main__":
    main()
