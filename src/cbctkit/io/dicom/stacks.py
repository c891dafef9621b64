"""Sorting DICOM images into stacks of parallel slices, and choosing one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset

from cbctkit.errors import InputError
from cbctkit.io.dicom.files import DicomFile
from cbctkit.io.limits import require_shape

_SAME_DEPTH_MM = 0.01


@dataclass(frozen=True, eq=False)
class Slice:
    """One frame of a file. `steps` (2, 3) leads to the next column and to the next row, in LPS mm."""

    file: DicomFile
    header: Dataset
    frame: int
    position: np.ndarray
    steps: np.ndarray

    def value(self, group: str, keyword: str) -> Any:
        return _frame_value(self.header, self.frame, group, keyword)


@dataclass(frozen=True, eq=False)
class Stack:
    """Parallel slices of one series in the order of their depth; `part` tells it from others of that series."""

    slices: list[Slice]
    part: str = ""

    @property
    def header(self) -> Dataset:
        return self.slices[0].header

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.slices[0].steps)
        return normal / np.linalg.norm(normal)

    @property
    def depths(self) -> np.ndarray:
        return np.array([each.position for each in self.slices]) @ self.normal

    def __str__(self) -> str:
        header = self.header
        description = f" {str(header.SeriesDescription)!r}" if header.get("SeriesDescription") else ""
        part = f"{self.part}, " if self.part else ""
        uid = str(header.get("SeriesInstanceUID"))
        return f"{header.get('Modality')} series{description} ({part}{len(self.slices)} slices, UID {uid!r})"


def slices_of(file: DicomFile, header: Dataset) -> list[Slice]:
    """The frames of an image that may be part of a volume: none for scouts, doses, screenshots and other objects."""
    is_ct = "CT Image" in getattr(header.file_meta.get("MediaStorageSOPClassUID"), "name", "")
    other = header.get("Modality") in ("RTDOSE", "SEG") or "LOCALIZER" in (header.get("ImageType") or ())
    if other or header.get("SamplesPerPixel", 1) != 1 or not (is_ct or "Rows" in header):
        return []
    frames = int(header.get("NumberOfFrames") or 1)
    require_shape((frames, header.get("Rows", 1), header.get("Columns", 1)), file.name)
    slices = []
    for frame in range(frames):
        position = _frame_value(header, frame, "PlanePositionSequence", "ImagePositionPatient")
        cosines = _frame_value(header, frame, "PlaneOrientationSequence", "ImageOrientationPatient")
        spacing = _frame_value(header, frame, "PixelMeasuresSequence", "PixelSpacing")
        if not (position and cosines and spacing) or (frames > 1 and "PerFrameFunctionalGroupsSequence" not in header):
            if is_ct and "AXIAL" in (header.get("ImageType") or "AXIAL"):
                raise InputError(
                    f"{file.name} lacks ImagePositionPatient, ImageOrientationPatient or PixelSpacing for a slice, so "
                    "its place is unknown. Export the series again."
                )
            return []
        steps = np.array(cosines, float).reshape(2, 3) * np.array(spacing, float)[::-1, None]
        if not np.linalg.norm(np.cross(*steps)) > 0:
            raise InputError(f"{file.name} has an orientation or a pixel spacing of zero. Export the series again.")
        slices.append(Slice(file, header, frame, np.array(position, float).reshape(3), steps))
    return slices


def _frame_value(header: Dataset, frame: int, group: str, keyword: str) -> Any:
    """An attribute from the frame's functional group, else from the shared one, else from the top level."""
    per_frame, shared = header.get("PerFrameFunctionalGroupsSequence"), header.get("SharedFunctionalGroupsSequence")
    for groups in ([per_frame[frame]] if per_frame else []) + list(shared or []):
        if groups.get(group) and keyword in groups.get(group)[0]:
            return groups.get(group)[0].get(keyword)
    return header.get(keyword)


def stacks_of(slices: list[Slice]) -> list[Stack]:
    """One stack for each series, plane and repeat. CT wins over other modalities, and volumes over lone images."""
    distinct = {
        (each.header.get("SOPInstanceUID") or each.file.name, each.frame, _acquisition(each), *each.position): each
        for each in slices
    }
    series = _grouped(list(distinct.values()), lambda each: str(each.header.get("SeriesInstanceUID")))
    stacks = [stack for uid in sorted(series) for plane in _planes(series[uid]) for stack in _repeats(plane)]
    stacks = [stack for stack in stacks if len(stack.slices) > 1] or stacks
    return [stack for stack in stacks if stack.header.get("Modality") == "CT"] or stacks


def choose(stacks: list[Stack], series: str | int | None, path: Path) -> Stack:
    """`series` is a place in the list, from 1, or a series' UID or description."""
    if not stacks:
        raise InputError(
            f"{path} holds no DICOM slices with positions. Give a CT series, or the path of a NIfTI, MHA or NRRD file."
        )
    chosen = stacks
    if series is not None:
        chosen = [stack for number, stack in enumerate(stacks, 1) if str(series) == str(number)] or [
            stack
            for stack in stacks
            if str(series) in (stack.header.get("SeriesInstanceUID"), stack.header.get("SeriesDescription"))
        ]
    if len(chosen) != 1:
        problem = f"holds {len(stacks)} volumes" if chosen else f"has no series {series!r}"
        raise InputError(
            f"{path} {problem}: {'; '.join(f'[{number}] {stack}' for number, stack in enumerate(stacks, 1))}. "
            "Pick one by its number in brackets, with --cbct-series or --planning-ct-series (series= in Python)."
        )
    return chosen[0]


def _grouped(slices: list[Slice], key: Callable[[Slice], Hashable]) -> dict[Any, list[Slice]]:
    groups = defaultdict(list)
    for each in slices:
        groups[key(each)].append(each)
    return groups


def _planes(slices: list[Slice]) -> list[list[Slice]]:
    planes = []
    for rest in _grouped(slices, lambda each: (each.header.Rows, each.header.Columns)).values():
        steps, unsorted = np.array([each.steps for each in rest]), np.ones(len(rest), bool)
        while unsorted.any():
            first = steps[unsorted.argmax()]
            alike = unsorted & (np.abs(steps - first).max(axis=(1, 2)) <= 1e-3 * np.abs(first).max())
            planes.append([rest[index] for index in np.flatnonzero(alike)])
            unsorted &= ~alike
    return planes


def _acquisition(each: Slice) -> int:
    number = each.value("FrameContentSequence", "FrameAcquisitionNumber") or each.header.get("AcquisitionNumber")
    return int(number or 0)


def _repeats(slices: list[Slice]) -> list[Stack]:
    """Split slices that repeat a position: by acquisition where that separates them, else by their order."""
    depths = Stack(slices).depths
    slices = [slices[index] for index in depths.argsort(kind="stable")]
    places = dict(zip(slices, np.cumsum(np.diff(np.sort(depths), prepend=depths.min()) > _SAME_DEPTH_MM), strict=True))
    repeats = max(Counter(places.values()).values())
    if repeats == 1:
        return [Stack(slices)]
    name, parts = "acquisition", _grouped(slices, _acquisition)
    if len(parts) > repeats or any(len({places[each] for each in part}) < len(part) for part in parts.values()):
        rank = {
            each: number
            for same in _grouped(slices, places.get).values()
            for number, each in enumerate(sorted(same, key=lambda s: (s.header.get("InstanceNumber") or 0, s.frame)), 1)
        }
        name, parts = "repeat", _grouped(slices, rank.get)
    return [Stack(parts[number], f"{name} {number}") for number in sorted(parts)]
