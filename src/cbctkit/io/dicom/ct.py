"""A volume as a derived CT series."""

import math
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import CTImageStorage

from cbctkit.errors import InputError
from cbctkit.geometry import LPS_TO_RAS
from cbctkit.images import Volume
from cbctkit.io.dicom.objects import decimals, item, new_series, new_uid, reference, save
from cbctkit.io.dicom.series import DicomSeries
from cbctkit.io.stored import is_sheared, itk_placement, reversed_axes


def write_ct(
    volume: Volume, folder: Path, source: Dataset, cbct: DicomSeries | None, description: str
) -> list[Dataset]:
    """Write one file for each index k of `volume`, in whole HU. Returns their headers."""
    lps = LPS_TO_RAS @ volume.grid.voxel_to_world
    if is_sheared(lps):
        raise InputError("A DICOM series needs a rectangular grid, but this one is sheared. Resample the volume.")
    hu = reversed_axes(volume.to_hu().data.detach()).cpu().numpy()
    intercept = min(math.floor(hu.min()), -1024)
    slope = max(math.ceil((float(hu.max()) - intercept) / 65535), 1)
    series = _series(source, lps, hu.shape, description)
    series.RescaleIntercept, series.RescaleSlope = str(intercept), str(slope)
    normal = np.cross(*np.reshape(series.ImageOrientationPatient, (2, 3)).astype(float))
    source_depths = np.array([each.position @ normal for each in cbct.stack.slices]) if cbct else np.empty(0)
    folder.mkdir()
    headers = []
    for index, image in enumerate(hu):
        position = lps[:3] @ [0, 0, index, 1]
        header = item(
            SOPInstanceUID=new_uid(),
            InstanceNumber=index + 1,
            ImagePositionPatient=decimals(position),
            SliceLocation=decimals([position @ normal])[0],
        )
        header.update({tag: element for tag, element in series.items() if tag not in header})
        if cbct:
            header.SourceImageSequence = [
                reference(cbct.stack.slices[np.abs(source_depths - position @ normal).argmin()].header)
            ]
        header.add_new("PixelData", "OW", np.rint((image - intercept) / slope).astype("<u2").tobytes())
        save(header, folder / f"{index + 1:04d}.dcm")
        del header.PixelData
        headers.append(header)
    return headers


def _series(source: Dataset, lps: np.ndarray, shape: tuple[int, ...], description: str) -> Dataset:
    _, spacing, direction = itk_placement(lps)
    series = new_series(source, CTImageStorage, "CT", 9001, description)
    series.update(
        item(
            ImageType=["DERIVED", "SECONDARY", "AXIAL"],
            DerivationDescription=f"{description}, computed by cbctkit. Research software, not a medical device.",
            ContentDate=series.SeriesDate,
            ContentTime=series.SeriesTime,
            PatientPosition=source.get("PatientPosition") or "",
            KVP="",
            AcquisitionNumber="",
            ImageOrientationPatient=decimals(direction[:, :2].T.ravel()),
            PixelSpacing=decimals(spacing[1::-1]),
            SliceThickness=decimals(spacing[2:])[0],
            Rows=shape[1],
            Columns=shape[2],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            BitsAllocated=16,
            BitsStored=16,
            HighBit=15,
            PixelRepresentation=0,
            RescaleType="HU",
            WindowCenter="40",
            WindowWidth="400",
        )
    )
    series.update(body_part(source))
    return series


def body_part(source: Dataset) -> Dataset:
    """The series' body part and side. An empty side means unknown, and is only allowed where the part may be paired."""
    part, side = source.get("BodyPartExamined"), source.get("Laterality")
    if part in ("ABDOMEN", "PELVIS", "CHEST", "THORAX", "HEAD", "NECK", "HEADNECK", "BRAIN", "LIVER", "PANCREAS"):
        return item(BodyPartExamined=part)
    return item(Laterality=side if side in ("L", "R") else "")
