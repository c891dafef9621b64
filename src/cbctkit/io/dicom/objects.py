"""What every DICOM object that we write shares."""

from collections.abc import Iterable
from copy import deepcopy
from datetime import datetime
from pathlib import Path
from typing import Any

import pydicom
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ImplicitVRLittleEndian, generate_uid

import cbctkit

_REQUIRED_OF_SOURCE = (
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
_OPTIONAL_OF_SOURCE = (
    "IssuerOfPatientID",
    "StudyDescription",
    "PatientIdentityRemoved",
    "DeidentificationMethod",
    "DeidentificationMethodCodeSequence",
)


def item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def new_uid() -> str:
    return generate_uid(prefix=None)


def decimals(values: Iterable[float]) -> list[str]:
    """Decimal strings within DICOM's 16 bytes."""
    return [f"{round(float(value), 9) + 0.0:.10g}" for value in values]


def reference(instance: Dataset) -> Dataset:
    return item(
        ReferencedSOPClassUID=instance.get("SOPClassUID"), ReferencedSOPInstanceUID=instance.get("SOPInstanceUID")
    )


def new_series(source: Dataset, sop_class: str, modality: str, number: int, description: str) -> Dataset:
    """A new series, and its first instance, in the patient, study and frame of reference of `source`."""
    now = datetime.now()
    dataset = item(SpecificCharacterSet="ISO_IR 192")
    for keyword in (*_REQUIRED_OF_SOURCE, *filter(source.get, _OPTIONAL_OF_SOURCE)):
        value = source.get(keyword) or ""
        setattr(dataset, keyword, _decoded(value))
    dataset.update(
        item(
            SOPClassUID=sop_class,
            SOPInstanceUID=new_uid(),
            InstanceNumber=1,
            InstanceCreationDate=f"{now:%Y%m%d}",
            InstanceCreationTime=f"{now:%H%M%S}",
            StudyInstanceUID=source.get("StudyInstanceUID") or new_uid(),
            FrameOfReferenceUID=source.get("FrameOfReferenceUID") or new_uid(),
            PositionReferenceIndicator=source.get("PositionReferenceIndicator") or "",
            Modality=modality,
            SeriesInstanceUID=new_uid(),
            SeriesNumber=number,
            SeriesDate=f"{now:%Y%m%d}",
            SeriesTime=f"{now:%H%M%S}",
            SeriesDescription=description[:64],
            Manufacturer="cbctkit",
            ManufacturerModelName="cbctkit (research use only)",
            SoftwareVersions=cbctkit.__version__,
        )
    )
    return dataset


def _decoded(value: Any) -> Any:
    """A copy as text, free of its source's character set."""
    if isinstance(value, pydicom.Sequence):
        return [item(**{each.keyword: _decoded(each.value) for each in entry if each.keyword}) for entry in value]
    return str(value) if isinstance(value, pydicom.valuerep.PersonName) else deepcopy(value)


def save(dataset: Dataset, path: Path) -> None:
    """Implicit VR: every system reads it, and it has no 64 KiB limit on a contour."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    if pydicom.__version__.startswith("2."):
        dataset.is_little_endian = dataset.is_implicit_VR = True
        pydicom.dcmwrite(path, dataset, write_like_original=False)
    else:
        pydicom.dcmwrite(path, dataset, enforce_file_format=True)
