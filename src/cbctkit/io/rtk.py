"""RTK's geometry XML. It gives the pose of each view; the pixels' size and place come from the projections' header."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from scipy.spatial.transform import Rotation

from cbctkit.errors import InputError
from cbctkit.geometry import LPS_TO_RAS, Trajectory
from cbctkit.io.limits import read_text, reading
from cbctkit.io.output import output_file

FIELDS = (
    "SourceToIsocenterDistance",
    "SourceToDetectorDistance",
    "GantryAngle",
    "OutOfPlaneAngle",
    "InPlaneAngle",
    "SourceOffsetX",
    "SourceOffsetY",
    "ProjectionOffsetX",
    "ProjectionOffsetY",
)
_ROOT = "RTKThreeDCircularGeometry"
_FIELD_INDEX = {name.lower(): index for index, name in enumerate(FIELDS)} | {"angle": 2}


def centered_panel(detector_shape: tuple[int, ...], pixel_mm: tuple[float, float]) -> np.ndarray:
    """The 2×3 map from (column, row, 1) to detector mm, for a (row, column) pitch."""
    (rows, columns), (row_mm, column_mm) = detector_shape, pixel_mm
    return np.array([[column_mm, 0, -column_mm * (columns - 1) / 2], [0, row_mm, -row_mm * (rows - 1) / 2]])


def rtk_trajectory(parameters: np.ndarray, detector_shape: tuple[int, ...], panel: np.ndarray) -> Trajectory:
    """`parameters` is (views, 9), in the order of `FIELDS`; `panel` maps (column, row, 1) to detector mm."""
    isocenter_mm, detector_mm = parameters[:, 0], parameters[:, 1]
    center = panel @ [(detector_shape[1] - 1) / 2, (detector_shape[0] - 1) / 2, 1]
    local = np.zeros((len(parameters), 4, 3))
    local[:, 0] = np.column_stack([parameters[:, 5:7], isocenter_mm])
    local[:, 1] = np.column_stack([parameters[:, 7:9] + center, isocenter_mm - detector_mm])
    local[:, 2:, :2] = panel[:, :2].T
    return Trajectory(detector_shape, local @ _rotations(parameters[:, 2:5]).transpose(0, 2, 1)).moved(LPS_TO_RAS)


def read_rtk_parameters(path: Path) -> np.ndarray:
    """(views, 9), in the order of `FIELDS`. A value holds until it is set again."""
    with reading(path, "an RTK geometry"):
        text = read_text(path).lstrip()
        if "<!ENTITY" in text:
            raise InputError(f"{path} defines XML entities, which an RTK geometry never does.")
        root = ElementTree.fromstring(text)
        if root.tag != _ROOT or root.get("version") not in ("2", "3"):
            raise InputError(f"{path} must be an {_ROOT} of version 2 or 3, but is <{root.tag} {root.attrib}>.")
        views: list[np.ndarray] = []
        current, matrices = np.zeros(len(FIELDS)), {}
        for child in root:
            is_view = child.tag.lower() == "projection"
            for element in child if is_view else [child]:
                name, value = element.tag.lower(), element.text or ""
                if name in _FIELD_INDEX:
                    current[_FIELD_INDEX[name]] = float(value)
                elif name == "matrix":
                    matrices[len(views)] = np.array(value.split(), dtype=float).reshape(3, 4)
                elif name == "radiuscylindricaldetector" and float(value) != 0:
                    raise InputError(f"{path} describes a curved detector. Only flat ones are supported; rebin it.")
                elif not name.startswith(("collimation", "radiuscylindricaldetector")):
                    raise InputError(f"{path} has the unknown field <{element.tag}>. Known: {', '.join(FIELDS)}.")
            if is_view:
                views.append(current.copy())
    return _checked(np.array(views), matrices, path)


def _checked(parameters: np.ndarray, matrices: dict[int, np.ndarray], path: Path) -> np.ndarray:
    if len(parameters) == 0 or not np.isfinite(parameters).all():
        raise InputError(f"{path} must hold at least one <Projection>, and only finite numbers.")
    if (parameters[:, 1] == 0).any():
        raise InputError(f"{path} has no SourceToDetectorDistance, which means a parallel beam. Only cones are read.")
    expected = _matrices(parameters)
    for view, matrix in matrices.items():
        if not np.allclose(matrix, expected[view], rtol=1e-5, atol=1e-3):
            raise InputError(f"In {path} the Matrix of view {view} contradicts its other fields. Remove or correct it.")
    return parameters


def rtk_parameters(trajectory: Trajectory) -> tuple[np.ndarray, np.ndarray]:
    """The `parameters` and `panel` from which `rtk_trajectory` makes `trajectory`."""
    lps = trajectory.moved(LPS_TO_RAS)
    across = lps.column_steps / np.linalg.norm(lps.column_steps, axis=1, keepdims=True)
    rotations = np.stack([across, np.cross(-lps.normals, across), -lps.normals], axis=2)
    local = lps.vectors @ rotations
    row_mm, column_mm = local[0, 3, 1], local[0, 2, 0]
    if not np.allclose(local[:, 2:, :2], np.diag([column_mm, row_mm]), rtol=0, atol=1e-5 * column_mm):
        raise InputError("RTK's geometry needs the same rectangular pixels in every view. Write a .csv table instead.")
    gantry = np.arctan2(rotations[:, 0, 2], rotations[:, 2, 2])
    out_of_plane = np.arctan2(-rotations[:, 1, 2], np.hypot(rotations[:, 0, 2], rotations[:, 2, 2]))
    angles = np.degrees(np.column_stack([gantry, out_of_plane, np.zeros_like(gantry)]))
    remainder = _rotations(angles).transpose(0, 2, 1) @ rotations  # well defined at gimbal lock too
    angles[:, 2] = np.degrees(np.arctan2(remainder[:, 1, 0], remainder[:, 0, 0]))
    distances = [local[:, 0, 2], local[:, 0, 2] - local[:, 1, 2]]
    parameters = np.column_stack([*distances, angles % 360, local[:, 0, :2], local[:, 1, :2]])
    return parameters, centered_panel(trajectory.detector_shape, (row_mm, column_mm))


def write_rtk_parameters(parameters: np.ndarray, path: Path) -> None:
    lines = ['<?xml version="1.0"?>', "<!DOCTYPE RTKGEOMETRY>", f'<{_ROOT} version="3">']
    for view, matrix in zip(parameters, _matrices(parameters), strict=True):
        lines += ["  <Projection>", *(f"    <{n}>{value:.15g}</{n}>" for n, value in zip(FIELDS, view, strict=True))]
        lines += ["    <Matrix>", *("      " + " ".join(f"{value:.15g}" for value in row) for row in matrix)]
        lines += ["    </Matrix>", "  </Projection>"]
    with output_file(path) as staged:
        staged.write_text("\n".join([*lines, f"</{_ROOT}>", ""]))


def _rotations(angles_deg: np.ndarray) -> np.ndarray:
    return Rotation.from_euler("YXZ", angles_deg, degrees=True).as_matrix()


def _matrices(parameters: np.ndarray) -> np.ndarray:
    """(views, 3, 4), from LPS mm to detector mm."""
    source = np.column_stack([parameters[:, 5:7], parameters[:, 0]])
    to_source = np.concatenate([_rotations(parameters[:, 2:5]).transpose(0, 2, 1), -source[:, :, None]], axis=2)
    camera = np.tile(np.eye(3), (len(parameters), 1, 1))
    camera[:, 0, 0] = camera[:, 1, 1] = -parameters[:, 1]
    camera[:, :2, 2] = parameters[:, 5:7] - parameters[:, 7:9]
    return camera @ to_source
