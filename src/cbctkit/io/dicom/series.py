"""A DICOM series as an array with its place."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset
from scipy import ndimage

from cbctkit.checks import Check
from cbctkit.geometry import LPS_TO_RAS
from cbctkit.images import AIR_HU
from cbctkit.io.dicom.files import dicom_files
from cbctkit.io.dicom.regrid import regular_volume
from cbctkit.io.dicom.stacks import Slice, Stack, choose, slices_of, stacks_of
from cbctkit.io.limits import reading, require_shape
from cbctkit.io.stored import StoredImage
from cbctkit.io.units import remove_padding
from cbctkit.progress import track


@dataclass(frozen=True, eq=False, repr=False)
class DicomSeries:
    """The headers of a series that was read, and the structure sets that lay beside it. It identifies the patient."""

    stack: Stack
    structure_sets: list[Dataset]

    @property
    def header(self) -> Dataset:
        return self.stack.header

    @property
    def instances(self) -> list[Dataset]:
        """One header for each file."""
        return list({each.file: each.header for each in self.stack.slices}.values())


def read_series(path: Path, series: str | int | None) -> tuple[StoredImage, DicomSeries]:
    with dicom_files(path) as files:
        slices, structure_sets = [], []
        for file in files:
            header = file.header()
            with reading(file.name, "DICOM"):
                slices += slices_of(file, header)
                structure_sets += [header] if header.get("Modality") == "RTSTRUCT" else []
        with reading(path, "DICOM"):
            stack = choose(stacks_of(slices), series, path)
            may_be_hu = _may_be_hu(stack.slices[0])
            require_shape((len(stack.slices), stack.header.Rows, stack.header.Columns), path)
            array = _pixels(stack, may_be_hu)
            checks = remove_padding(array) if may_be_hu else [Check("unit", False, "The series is not a CT in HU.")]
            fill = max(float(array.min()), AIR_HU) if may_be_hu else float(array.min())
            array, affine, regridding = regular_volume(array, stack, fill, path)
    stored = StoredImage(array, LPS_TO_RAS @ affine, None if may_be_hu else "arbitrary", checks + regridding)
    return stored, DicomSeries(stack, structure_sets)


def _may_be_hu(first: Slice) -> bool:
    """Some classic CT images call HU "US", which is "unspecified"; an enhanced one that says so means it."""
    kind = str(first.value("PixelValueTransformationSequence", "RescaleType") or "HU").upper()
    is_classic = "PerFrameFunctionalGroupsSequence" not in first.header
    return first.header.get("Modality") == "CT" and (kind.startswith(("HU", "HOUN")) or (kind == "US" and is_classic))


def _pixels(stack: Stack, is_hu: bool) -> np.ndarray:
    """Rescaled values (slices, rows, columns), with padding turned into air."""
    array = np.empty((len(stack.slices), stack.header.Rows, stack.header.Columns), np.float32)
    by_file = defaultdict(list)
    for each, image in zip(stack.slices, array, strict=True):
        by_file[each.file].append((each, image))
    for file in track(list(by_file), "Reading DICOM"):
        with reading(file.name, "a DICOM image"):
            frames = file.dataset().pixel_array.reshape(-1, *array.shape[1:])
        for each, image in by_file[file]:
            slope = float(each.value("PixelValueTransformationSequence", "RescaleSlope") or 1)
            intercept = float(each.value("PixelValueTransformationSequence", "RescaleIntercept") or 0)
            image[:] = frames[each.frame] * np.float32(slope) + np.float32(intercept)
            if is_hu and isinstance(each.header.get("PixelPaddingValue"), int):
                image[_padding(frames[each.frame], image, each.header)] = AIR_HU
    return array


def _padding(stored: np.ndarray, hu: np.ndarray, header: Dataset) -> np.ndarray:
    limit = header.get("PixelPaddingRangeLimit")
    limits = np.array([header.PixelPaddingValue, header.PixelPaddingValue if limit is None else limit])
    low, high = np.sort(limits.astype(np.int16 if header.PixelRepresentation else np.uint16))  # 63536 may mean -2000
    padding = (stored >= low) & (stored <= high)
    if (hu[padding] > AIR_HU).any():  # tissue may share the value, so only what touches a corner is padding
        regions = ndimage.label(padding)[0]
        padding &= np.isin(regions, regions[[0, 0, -1, -1], [0, -1, 0, -1]])
    return padding
