"""The planning CT's RT Structure Set, carried to a new series."""

from pathlib import Path

import numpy as np
import torch
from pydicom import Dataset
from pydicom.uid import RTStructureSetStorage

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.geometry import LPS_TO_RAS, Alignment, Grid, transform_points
from cbctkit.io.dicom.contours import Region, outlines
from cbctkit.io.dicom.files import dicom_files
from cbctkit.io.dicom.objects import item, new_series, reference
from cbctkit.io.dicom.series import DicomSeries
from cbctkit.io.limits import existing, reading
from cbctkit.progress import track

_FLIP = np.diag(LPS_TO_RAS)[:3]
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def find_structure_set(planning_ct: DicomSeries, path: str | Path | None) -> tuple[Dataset | None, list[Check]]:
    """The structure set at `path`, or else the one that lay beside the planning CT and was drawn on it."""
    candidates = planning_ct.structure_sets
    if path is not None:
        with dicom_files(existing(path)) as files:
            candidates = [header for file in files if (header := file.header()).get("Modality") == "RTSTRUCT"]
    frame, series = (planning_ct.header.get(keyword) for keyword in ("FrameOfReferenceUID", "SeriesInstanceUID"))
    with reading(path or "the structure set", "RTSTRUCT"):
        in_frame = [each for each in candidates if frame in _frames(each)]
        drawn_on_it = [each for each in in_frame if _referenced_series(each) <= {series}]
    if len(drawn_on_it) == 1:
        return drawn_on_it[0], []
    if path is None:
        message = (
            f"No contours were carried: of {len(candidates)} structure sets beside the planning CT, {len(drawn_on_it)} "
            "were drawn on it. Name one with --structures."
        )
        return None, [Check("structures", False, message)] if candidates else []
    if len(in_frame) != 1:
        raise InputError(
            f"{path} must hold one RTSTRUCT in the planning CT's frame of reference, but holds {len(in_frame)}. "
            "Give the file that was drawn on this planning CT."
        )
    return in_frame[0], [
        Check("structures", False, "The structure set was drawn on another series than the planning CT.")
    ]


def _frames(structure_set: Dataset) -> set[str]:
    return {roi.get("ReferencedFrameOfReferenceUID") for roi in structure_set.get("StructureSetROISequence", [])}


def _referenced_series(structure_set: Dataset) -> set[str]:
    return {
        series.get("SeriesInstanceUID")
        for frame in structure_set.get("ReferencedFrameOfReferenceSequence", [])
        for study in frame.get("RTReferencedStudySequence", [])
        for series in study.get("RTReferencedSeriesSequence", [])
    }


def carried_structure_set(
    source: Dataset, planning_ct: DicomSeries, alignment: Alignment, grid: Grid, images: list[Dataset]
) -> tuple[Dataset, list[Check]]:
    """`source` on `images`, the slices of `grid`. `alignment` maps their points to the planning CT's."""
    dataset = _empty_structure_set(images)
    drawings = {int(each.ReferencedROINumber): each for each in source.get("ROIContourSequence", [])}
    kinds = {int(each.ReferencedROINumber): each for each in source.get("RTROIObservationsSequence", [])}
    incomplete = []
    for roi in track(list(source.StructureSetROISequence), "Carrying contours"):
        number = int(roi.ROINumber)
        contours: list[Dataset] = []
        drawing, is_whole = drawings.get(number, Dataset()), False
        if roi.get("ReferencedFrameOfReferenceUID") == planning_ct.header.get("FrameOfReferenceUID"):
            contours, is_whole = _carried(drawing.get("ContourSequence", []), planning_ct, alignment, grid, images)
        incomplete += [] if is_whole else [str(number)]
        dataset.StructureSetROISequence.append(
            item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
                ROIName=roi.get("ROIName") or "",
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        shown = {"ROIDisplayColor": drawing.get("ROIDisplayColor"), "ContourSequence": contours}
        dataset.ROIContourSequence.append(item(ReferencedROINumber=number, **{k: v for k, v in shown.items() if v}))
        kind = kinds.get(number, Dataset()).get("RTROIInterpretedType") or ""
        dataset.RTROIObservationsSequence.append(
            item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType=kind, ROIInterpreter="")
        )
    message = f"{len(dataset.StructureSetROISequence)} structures were carried from the planning CT. Review them."
    if incomplete:
        message += (
            f" Not whole on the new series, as they run past its grid or vanish on it: ROI {', '.join(incomplete)}."
        )
    return dataset, [Check("structures", not incomplete, message)]


def _empty_structure_set(images: list[Dataset]) -> Dataset:
    dataset = new_series(images[0], RTStructureSetStorage, "RTSTRUCT", 9003, "Contours carried from the planning CT")
    series = item(SeriesInstanceUID=images[0].SeriesInstanceUID, ContourImageSequence=[reference(i) for i in images])
    study = item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    frame = item(FrameOfReferenceUID=dataset.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    dataset.update(
        item(
            OperatorsName="",
            StructureSetLabel="Carried to sCT",
            StructureSetDate=dataset.SeriesDate,
            StructureSetTime=dataset.SeriesTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[frame],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    return dataset


def _carried(
    contours: list[Dataset], planning_ct: DicomSeries, alignment: Alignment, grid: Grid, images: list[Dataset]
) -> tuple[list[Dataset], bool]:
    """The contours of one structure on the new slices, and whether all of it arrived."""
    carried, polygons = [], []
    for contour in contours:
        points, kind = _points(contour), str(contour.get("ContourGeometricType"))
        if kind.startswith("CLOSED"):
            polygons += [points] if len(points) > 2 else []
        elif len(points):
            moved = alignment.inverse_points(torch.from_numpy(points)).numpy()
            carried.append(_contour("POINT" if kind == "POINT" else "OPEN_NONPLANAR", moved))
    if not polygons:
        return carried, True
    stack, plane_to_world = planning_ct.stack, np.eye(4)
    plane_to_world[:3, :3] = np.column_stack([*stack.slices[0].steps, stack.normal])
    if max(np.ptp(polygon * _FLIP @ stack.normal) for polygon in polygons) > 0.5:
        raise InputError("A contour does not lie in a slice of the planning CT. Give the set that was drawn on it.")
    region = Region.from_polygons(polygons, np.linalg.inv(LPS_TO_RAS @ plane_to_world), stack.depths)
    samples = torch.from_numpy(np.concatenate([polygon[:: len(polygon) // 50 + 1] for polygon in polygons])).float()
    near = transform_points(grid.world_to_voxel, alignment.inverse_points(samples)).numpy()
    closed = [_contour("CLOSED_PLANAR", line, images[index]) for index, line in outlines(region, alignment, grid, near)]
    return carried + closed, bool(closed) and bool(((near > -1) & (near < grid.shape)).all())


def _points(contour: Dataset) -> np.ndarray:
    """(points, 3) in RAS mm. Parsing the bytes directly is many times as fast as pydicom's decimal strings."""
    value = contour.get_item("ContourData").value if "ContourData" in contour else None
    numbers = value.strip(b" \0").split(b"\\") if isinstance(value, bytes) and value else value
    return np.array(numbers or [], dtype=float).reshape(-1, 3) * _FLIP


def _contour(kind: str, points: np.ndarray, image: Dataset | None = None) -> Dataset:
    contour = item(ContourGeometricType=kind, NumberOfContourPoints=len(points))
    if image is not None:
        contour.ContourImageSequence = [reference(image)]
    text = "\\".join(f"{value:.4f}" for value in (points * _FLIP).ravel())
    contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())  # implicit VR: read back as decimals
    return contour
