"""Alignments as ITK transforms, which map fixed points to moving points in LPS."""

from pathlib import Path

import numpy as np
import torch

from cbctkit.geometry import LPS_TO_RAS, Alignment, Grid
from cbctkit.io.nifti import write_nifti
from cbctkit.io.output import output_file


def write_alignment(alignment: Alignment, folder: str | Path, grid: Grid) -> None:
    """Write `rigid.tfm`, the matrix alone, and `deformation.nii.gz`, the whole map as displacements on `grid`.

    Each file stands on its own: the field includes the matrix.
    """
    lps = LPS_TO_RAS @ alignment.matrix @ LPS_TO_RAS
    numbers = " ".join(f"{value:.17g}" for value in [*lps[:3, :3].ravel(), *lps[:3, 3]])
    with output_file(Path(folder) / "rigid.tfm") as staged:
        staged.write_text(
            "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
            f"Parameters: {numbers}\nFixedParameters: 0 0 0\n"
        )
    with output_file(Path(folder) / "deformation.nii.gz") as staged:
        write_nifti(lps_displacements(alignment, grid), grid.voxel_to_world, staged)


def lps_displacements(alignment: Alignment, grid: Grid) -> np.ndarray:
    """Moving minus fixed position, (3, k, j, i) in LPS mm, at the voxels of `grid`."""
    device = "cpu" if alignment.displacement is None else alignment.displacement.device
    points = grid.points(device)
    field = np.empty((3, *grid.shape[::-1]), np.float32)
    with torch.no_grad():
        for start in range(0, grid.shape[2], 16):
            slab = points[:, :, start : start + 16]
            field[:, start : start + 16] = (alignment(slab) - slab).permute(3, 2, 1, 0).cpu().numpy()
    field[:2] *= -1
    return field
