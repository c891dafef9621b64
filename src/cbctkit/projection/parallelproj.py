"""Joseph's method through libparallelproj 1.x (Schramm and Thielemans), with the interface of `cpu`."""

import ctypes
import ctypes.util
import os
from functools import cache

import numpy as np
import torch

from cbctkit.errors import InputError


def library_path() -> str | None:
    return os.environ.get("PARALLELPROJ_C_LIB") or ctypes.util.find_library("parallelproj_c")


@cache
def _library() -> ctypes.CDLL:
    path = library_path()
    if path is None:
        raise InputError(
            "The parallelproj back end needs libparallelproj 1.x. Install it from conda-forge and set "
            "PARALLELPROJ_C_LIB to its libparallelproj_c library file."
        )
    library = ctypes.CDLL(path)
    floats, integers = (np.ctypeslib.ndpointer(kind, flags="C") for kind in (np.float32, np.int32))
    for function in library.joseph3d_fwd, library.joseph3d_back:
        function.argtypes, function.restype = [*[floats] * 6, ctypes.c_longlong, integers], None
    return library


def joseph(volumes: torch.Tensor, rays: np.ndarray, projections: torch.Tensor, *, transpose: bool) -> None:
    """Works in voxel units and rescales each ray to mm, so that oblique grids work too."""
    shape = np.array(volumes.shape[1:], np.int32)
    row, column = np.indices(projections.shape[2:]).reshape(2, -1)
    pixels = np.stack([column, row, np.ones_like(row)], axis=1)
    lattice = np.zeros(3, np.float32), np.ones(3, np.float32)
    trace = _library().joseph3d_back if transpose else _library().joseph3d_fwd
    for view, table in enumerate(rays):
        directions = pixels @ table[:, 1:4].T
        lengths = np.linalg.norm(directions, axis=1)
        mm_per_voxel = (np.linalg.norm(pixels @ table[:, 4:].T, axis=1) / lengths).astype(np.float32)
        distance, radius = np.linalg.norm(table[:, 0] - shape / 2), np.linalg.norm(shape + 4) / 2
        starts, ends = (
            (table[:, 0] + directions * (reach / lengths[:, None])).astype(np.float32)
            for reach in (max(distance - radius, 0), distance + radius)
        )
        for volume, image in zip(volumes.numpy(), projections.numpy()[:, view], strict=True):
            values = image.ravel() * mm_per_voxel
            trace(starts, ends, volume, *lattice, values, len(values), shape)
            if not transpose:
                image += (values * mm_per_voxel).reshape(image.shape)
