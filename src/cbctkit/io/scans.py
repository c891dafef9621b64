from pathlib import Path

import numpy as np
import torch

from cbctkit.geometry import LPS_TO_RAS
from cbctkit.images import Scan
from cbctkit.io.image_files import read_image, write_image
from cbctkit.io.limits import existing
from cbctkit.io.rtk import read_rtk_parameters, rtk_parameters, rtk_trajectory, write_rtk_parameters


def read_scan(projections, geometry):
    stored = read_image(existing(projections))
    panel = (LPS_TO_RAS @ stored.voxel_to_world)[:2, [0, 1, 3]]
    trajectory = rtk_trajectory(read_rtk_parameters(existing(geometry)), stored.array.shape[1:], panel)
    return Scan(torch.from_numpy(np.require(stored.array, np.float32, "CW")), trajectory)


def write_scan(scan, projections, geometry):
    parameters, panel = rtk_parameters(scan.trajectory)
    affine = np.eye(4)
    affine[:2, [0, 1, 3]] = panel
    write_image(scan.data.detach().cpu().numpy(), LPS_TO_RAS @ affine, Path(projections))
    write_rtk_parameters(parameters, Path(geometry))
