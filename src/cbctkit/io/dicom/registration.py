"""The rigid or affine part of an alignment as a Spatial Registration object."""

import numpy as np
from pydicom import Dataset
from pydicom.uid import SpatialRegistrationStorage

from cbctkit.geometry import LPS_TO_RAS
from cbctkit.io.dicom.ct import body_part
from cbctkit.io.dicom.objects import decimals, item, new_series, reference


def spatial_registration(fixed_to_moving: np.ndarray, fixed: list[Dataset], moving: list[Dataset]) -> Dataset:
    """The object lives in the frame of the `fixed` images. Its matrices map each series' points into that frame."""
    dataset = new_series(fixed[0], SpatialRegistrationStorage, "REG", 9002, "Planning CT to synthetic CT")
    dataset.update(body_part(fixed[0]))
    moving_to_fixed = LPS_TO_RAS @ np.linalg.inv(fixed_to_moving) @ LPS_TO_RAS
    dataset.update(
        item(
            ContentDate=dataset.SeriesDate,
            ContentTime=dataset.SeriesTime,
            ContentLabel="REGISTRATION",
            ContentDescription=dataset.SeriesDescription,
            ContentCreatorName="",
            RegistrationSequence=[
                _registration(fixed, np.eye(4), "125021"),
                _registration(moving, moving_to_fixed, "125024"),
            ],
            ReferencedSeriesSequence=[_series_reference(fixed)],
        )
    )
    study = moving[0].get("StudyInstanceUID")
    if study == dataset.StudyInstanceUID:
        dataset.ReferencedSeriesSequence.append(_series_reference(moving))
    else:
        other_study = item(StudyInstanceUID=study, ReferencedSeriesSequence=[_series_reference(moving)])
        dataset.StudiesContainingOtherReferencedInstancesSequence = [other_study]
    return dataset


def _registration(images: list[Dataset], matrix: np.ndarray, code: str) -> Dataset:
    meaning = {"125021": "Frame of Reference Identity", "125024": "Image Content-based Alignment"}[code]
    linear = matrix[:3, :3]
    is_rigid = np.allclose(linear.T @ linear, np.eye(3), atol=1e-4) and np.linalg.det(linear) > 0
    if is_rigid:  # planning systems test orthonormality more tightly than float32 holds it
        left, _, right = np.linalg.svd(linear)
        matrix = np.vstack([np.column_stack([left @ right, matrix[:3, 3]]), [0, 0, 0, 1]])
    transform = item(
        FrameOfReferenceTransformationMatrixType="RIGID" if is_rigid else "AFFINE",
        FrameOfReferenceTransformationMatrix=decimals(matrix.ravel()),
    )
    kind = item(CodeValue=code, CodingSchemeDesignator="DCM", CodeMeaning=meaning)
    entry = item(
        ReferencedImageSequence=[reference(image) for image in images],
        MatrixRegistrationSequence=[item(RegistrationTypeCodeSequence=[kind], MatrixSequence=[transform])],
    )
    if images[0].get("FrameOfReferenceUID"):
        entry.FrameOfReferenceUID = images[0].FrameOfReferenceUID
    return entry


def _series_reference(images: list[Dataset]) -> Dataset:
    uid = images[0].get("SeriesInstanceUID")
    return item(SeriesInstanceUID=uid, ReferencedInstanceSequence=[reference(image) for image in images])
