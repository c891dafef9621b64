import numpy as np
import pydicom
import pytest
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid


@pytest.fixture
def ramp():
    """A lopsided phantom that is linear in LPS mm, so interpolation keeps it exact."""
    return lambda lps: lps @ [3.0, 7.0, -5.0] + 11


@pytest.fixture
def write_series(ramp):
    """Writes CT slices with pydicom alone. Pixels are `values` at their LPS positions, which are returned."""

    def write(folder, positions=None, cosines=(1, 0, 0, 0, 1, 0), values=ramp, shape=(12, 16), slope=0.25, **tags):
        folder.mkdir(parents=True, exist_ok=True)
        across, down = np.reshape(cosines, (2, 3))
        if positions is None:
            positions = [-15 * across - 8 * down + (3 * n - 6) * np.cross(across, down) for n in range(6)]
        uids = {name: generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
        rows, columns = np.indices(shape)
        points = np.array(
            [position + columns[..., None] * 2.0 * across + rows[..., None] * 1.5 * down for position in positions]
        )
        for position, plane in zip(positions, points, strict=True):
            dataset = Dataset()
            attributes = uids | {
                "SOPClassUID": CTImageStorage,
                "SOPInstanceUID": generate_uid(),
                "SpecificCharacterSet": "ISO_IR 100",
                "PatientName": "Müller^Jörg",
                "PatientID": "P-123",
                "PatientPosition": "HFS",
                "Modality": "CT",
                "ImagePositionPatient": [f"{value:.6f}" for value in position],
                "ImageOrientationPatient": [f"{value:.8f}" for value in cosines],
                "PixelSpacing": [1.5, 2.0],
                "RescaleSlope": slope,
                "RescaleIntercept": -1024,
                "Rows": shape[0],
                "Columns": shape[1],
                "SamplesPerPixel": 1,
                "PhotometricInterpretation": "MONOCHROME2",
                "BitsAllocated": 16,
                "BitsStored": 16,
                "HighBit": 15,
                "PixelRepresentation": 1,
                "PixelData": np.rint((values(plane) + 1024) / slope).astype("<i2").tobytes(),
            }
            for keyword, value in (attributes | tags).items():
                if value is not None:
                    setattr(dataset, keyword, value)
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
            path = folder / dataset.SOPInstanceUID  # so the files' order is arbitrary
            if pydicom.__version__.startswith("2."):
                dataset.is_little_endian, dataset.is_implicit_VR = True, False
                dataset.save_as(path, write_like_original=False)
            else:
                dataset.save_as(path, enforce_file_format=True)
        return points

    return write
