"""Draws a CBCT, its planning CT and the synthetic CT: python scripts/figure_synthesis.py CBCT PLANNING_CT OUT.png"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import sct_fusion
from cbctkit.geometry import Alignment, Grid
from cbctkit.images import resample
from cbctkit.io import read_volume
from cbctkit.workflows import load_weights
from sct_fusion.methods import synthesize
from sct_fusion.network import FusionNetwork


def main(cbct_path: str, planning_ct_path: str, out: str) -> None:
    cbct, planning_ct = read_volume(cbct_path), read_volume(planning_ct_path, unit="HU")
    network = load_weights(FusionNetwork(), Path(sct_fusion.__file__).parents[1] / "models" / "model.pt")
    result = synthesize(cbct, planning_ct, network=network)
    assert result.alignment is not None
    center_mm = result.maps["field_of_view"].grid.center_mm + np.array([-15, -10, 20])
    plane = Grid.centered((390, 290, 1), 1.0, center_mm)
    panels = {
        "CBCT (today)": resample(cbct, plane),
        "Planning CT (another day)": resample(planning_ct, plane, Alignment(result.alignment.matrix)),
        "Synthetic CT": resample(result.volume, plane),
    }
    figure = Figure(figsize=(10.5, 2.9), layout="constrained", facecolor="black")
    for axis, (title, image) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axis.imshow(image.data[..., 0].flip(0).T, "gray", vmin=-450, vmax=450, origin="lower")
        axis.set_title(title, color="white")
        axis.axis("off")
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
