"""The peer: elastix's default B-spline registration, with a 15 mm grid. It needs the package itk-elastix.

On a shaded, truncated CBCT its default rigid stage goes astray. So it gets a rigid start and our corrected CBCT,
and the time that those take is not counted against it.
"""

import time
from typing import Any

import numpy as np
import torch

from cbctkit.geometry import LPS_TO_RAS, Alignment, Grid
from cbctkit.images import Volume
from sct_fusion.methods import fuse
from sct_fusion.preparation import working_cbct, working_pair


def elastix(cbct: Volume, planning_ct: Volume) -> tuple[Alignment, float]:
    """The map from CBCT points to planning CT points, and its CPU seconds. The two must be rigidly aligned."""
    import itk

    settings = itk.ParameterObject.New()
    settings.AddParameterMap(settings.GetDefaultParameterMap("bspline", 4, 15.0))
    settings.SetParameter("WriteResultImage", "false")
    pair = working_pair(working_cbct(cbct), planning_ct, Alignment())
    corrected = Volume(fuse(pair, "corrected-cbct")[0], pair.cbct.grid)
    fixed = _image(corrected.data, corrected.grid)
    method = itk.ElastixRegistrationMethod.New(fixed, _image(planning_ct.data, planning_ct.grid))
    method.SetFixedMask(_image(pair.cbct.field.byte(), corrected.grid))
    method.SetParameterObject(settings)
    method.SetNumberOfThreads(torch.get_num_threads())
    start = time.process_time()
    method.Update()
    seconds = time.process_time() - start
    transform = method.ConvertToItkTransform(method.GetCombinationTransform())
    grid, flip = corrected.grid.with_spacing(5), np.diag(LPS_TO_RAS)[:3]
    points = grid.points().numpy().reshape(-1, 3) * flip
    offsets = (np.array([tuple(transform.TransformPoint(point)) for point in points.tolist()]) - points) * flip
    return Alignment(displacement=torch.tensor(offsets.T).float().reshape(3, *grid.shape), grid=grid), seconds


def _image(data: torch.Tensor, grid: Grid) -> Any:
    import itk

    image = itk.image_from_array(np.ascontiguousarray(data.cpu().numpy().T))
    to_lps = LPS_TO_RAS @ grid.voxel_to_world
    image.SetSpacing(grid.spacing_mm.tolist())
    image.SetOrigin(to_lps[:3, 3].tolist())
    image.SetDirection(itk.matrix_from_array(to_lps[:3, :3] / grid.spacing_mm))
    return image
