"""The `dicom/` folder of a result."""

from dataclasses import replace
from pathlib import Path

import torch
from pydicom import Dataset

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.geometry import Alignment
from cbctkit.images import Volume
from cbctkit.io.dicom.ct import write_ct
from cbctkit.io.dicom.files import quietly
from cbctkit.io.dicom.objects import item, new_uid, save
from cbctkit.io.dicom.registration import spatial_registration
from cbctkit.io.dicom.series import DicomSeries
from cbctkit.io.dicom.structures import carried_structure_set, find_structure_set
from cbctkit.io.limits import reading
from cbctkit.io.output import output_folder


def write_dicom(
    folder: str | Path,
    volume: Volume,
    cbct: DicomSeries | None,
    *,
    planning_ct: DicomSeries | None = None,
    alignment: Alignment | None = None,
    structures: str | Path | None = None,
    description: str = "",
) -> list[Check]:
    """Write `ct/*.dcm` and, given a DICOM planning CT and its alignment, `registration.dcm` and `rtstruct.dcm`.

    The series joins the patient, study and frame of reference of `cbct`. Without one it gets a frame of its own, in the
    planning CT's study or under a made-up patient. `structures` defaults to the set that lay beside the planning CT.
    """
    if structures is not None and (planning_ct is None or alignment is None):
        raise InputError("Contours can only be carried from a planning CT in DICOM. Give one, or drop --structures.")
    with quietly(), torch.no_grad(), output_folder(folder, names=("ct", "registration.dcm", "rtstruct.dcm")) as staged:
        source = cbct.header if cbct else _unplaced_source(planning_ct)
        images = write_ct(volume, staged / "ct", source, cbct, description or "Synthetic CT")
        if planning_ct is None or alignment is None:
            return []
        save(spatial_registration(alignment.matrix, images, planning_ct.instances), staged / "registration.dcm")
        structure_set, checks = find_structure_set(planning_ct, structures)
        if structure_set is not None:
            if alignment.displacement is not None:
                alignment = replace(alignment, displacement=alignment.displacement.float().cpu())
            with reading(structures or "the planning CT's structure set", "RTSTRUCT"):
                carried, carrying = carried_structure_set(structure_set, planning_ct, alignment, volume.grid, images)
            save(carried, staged / "rtstruct.dcm")
            checks += carrying
        return _identity_checks(source, planning_ct.header) + checks


def _unplaced_source(planning_ct: DicomSeries | None) -> Dataset:
    """Planning systems refuse an empty name, ID or position."""
    source = item(PatientName="Unknown^Patient", PatientID=f"cbctkit-{new_uid()[-12:]}", PatientPosition="HFS")
    if planning_ct is not None:
        source.update({element.tag: element for element in planning_ct.header})
    source.pop("FrameOfReferenceUID", None)
    return source


def _identity_checks(source: Dataset, planning: Dataset) -> list[Check]:
    checks = []
    if source.get("PatientID") != planning.get("PatientID"):
        checks.append(Check("patient", False, "The CBCT and the planning CT have different patient IDs."))
    if source.get("FrameOfReferenceUID") and source.FrameOfReferenceUID == planning.get("FrameOfReferenceUID"):
        message = "Both series share one frame of reference, so a planning system may ignore the registration object."
        checks.append(Check("frame of reference", True, message))
    return checks
