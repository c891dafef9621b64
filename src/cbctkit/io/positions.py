"""From the scanner's frame to the patient's."""

import numpy as np

from cbctkit.errors import InputError, require_choice
from cbctkit.geometry import LPS_TO_RAS, Trajectory

_RIGHT, _TO_GANTRY, _UP = np.eye(3)  # IEC 61217's fixed axes x, y and z, seen from the foot of the couch
_LEFT_AND_HEAD = {
    "HFS": (_RIGHT, _TO_GANTRY),
    "HFP": (-_RIGHT, _TO_GANTRY),
    "FFS": (-_RIGHT, -_TO_GANTRY),
    "FFP": (_RIGHT, -_TO_GANTRY),
    "HFDR": (_UP, _TO_GANTRY),
    "HFDL": (-_UP, _TO_GANTRY),
    "FFDR": (_UP, -_TO_GANTRY),
    "FFDL": (-_UP, -_TO_GANTRY),
}
PATIENT_POSITIONS = tuple(_LEFT_AND_HEAD)
ASTRA_TO_IEC = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])


def iec_to_lps(position: str) -> np.ndarray:
    """The 3×3 rotation from the scanner's IEC axes to the patient's LPS axes."""
    require_choice("patient position", position.upper(), PATIENT_POSITIONS)
    left, head = _LEFT_AND_HEAD[position.upper()]
    return np.array([left, np.cross(head, left), head])


def in_patient_frame(trajectory: Trajectory, position: str) -> Trajectory:
    """An orbit about y is taken to be in IEC's (and RTK's) axes, one about z in ASTRA's, where y points down."""
    axis = (trajectory.normals**2).mean(axis=0).argmin()
    if axis == 0:
        raise InputError("A patient position needs an orbit about the y or the z axis, but this one turns about x.")
    scanner_to_patient = np.eye(4)
    scanner_to_patient[:3, :3] = iec_to_lps(position) @ (ASTRA_TO_IEC if axis == 2 else np.eye(3))
    return trajectory.moved(LPS_TO_RAS @ scanner_to_patient @ LPS_TO_RAS)
