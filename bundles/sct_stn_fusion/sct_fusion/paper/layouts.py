"""Finding pairs of CBCT and CT in the folders of public data sets, and in one's own."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from cbctkit.errors import InputError
from cbctkit.images import Volume
from cbctkit.io import IMAGE_SUFFIXES, read_volume
from cbctkit.io.limits import read_text, reading

_DEEPEST = 4  # folders between a data set's root and its cases


@dataclass(frozen=True)
class Case:
    """A CT in HU and, in the same world frame, its CBCT; without one it has to be simulated.

    `views` is the CBCT's number of projections, where the data set has several.
    """

    name: str
    patient: str
    ct: Path
    cbct: Path | None = None
    mask: Path | None = None
    views: int | None = None

    def load(self) -> tuple[Volume | None, Volume]:
        return read_volume(self.cbct) if self.cbct else None, read_volume(self.ct, unit="HU")


def find_cases(dataset_dir: str | Path, views: Collection[int] | None = None) -> list[Case]:
    """The cases of the first layout that fits. `views` picks quality levels of CBCTLiTS; by default all."""
    root = Path(str(dataset_dir)).expanduser()
    if not root.exists():
        raise InputError(f"{root} does not exist. Check --dataset_dir.")
    for layout in (_datalist, _cbctlits, _case_folders, _pancreatic, _plain_cts):
        if cases := list(layout(root)):
            levels = sorted({case.views for case in cases if case.views})
            if levels and views and not set(views) <= set(levels):
                raise InputError(f"{root} has CBCTs of {levels} views, but {list(views)} were asked for. Set --views.")
            return [case for case in cases if not (views and case.views) or case.views in views]
    raise InputError(
        f"Found no cases in {root}. Give CBCTLiTS, SynthRAD, Pancreatic-CT-CBCT-SEG, a datalist.json, folders that "
        "each hold cbct.* and ct.*, or a folder of CTs."
    )


def _stem(path: Path) -> str:
    return re.sub(r"\.(nii(\.gz)?|mh[ad]|nrrd|nhdr|zip)$", "", path.name, flags=re.IGNORECASE)


def _images(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.name.lower().endswith(IMAGE_SUFFIXES))


def _folders(root: Path) -> list[Path]:
    return [root, *sorted(path for depth in range(1, _DEEPEST + 1) for path in root.glob("[!.]*/" * depth))]


def _datalist(root: Path) -> Iterator[Case]:
    """Decathlon's form: lists of {"image": CBCT, "label": CT}, or {"cbct", "ct"}; "mask" and "patient" are optional."""
    file = next((path for path in (root, root / "datalist.json", root / "dataset.json") if path.is_file()), None)
    if file is None:
        return
    with reading(file, "a datalist"):
        document = json.loads(read_text(file))
        for entry in (entry for part in ("training", "validation", "test") for entry in document.get(part, [])):
            if isinstance(entry, str) or not (entry.get("ct") or entry.get("label")):
                continue  # Decathlon lists its test images without labels
            names = entry.get("ct") or entry["label"], entry.get("cbct") or entry.get("image"), entry.get("mask")
            ct, cbct, mask = (name and file.parent / name.replace("\\", "/") for name in names)
            if missing := [path for path in (ct, cbct, mask) if path and not path.exists()]:
                raise InputError(f"{file} lists {missing[0]}, which does not exist. Paths are relative to the list.")
            name = _stem(Path(names[1] or names[0])) if (cbct or ct).parent == file.parent else None
            name = name or f"{(cbct or ct).parent.name}/{_stem(cbct or ct)}"
            yield Case(name, str(entry.get("patient", ct)), ct, cbct or None, mask or None)


def _cbctlits(root: Path) -> Iterator[Case]:
    """The training part, which is what the paper splits; the test part only where it is alone."""
    for part in ("TRAIN", "TEST"):
        for folder in [*root.glob(f"{part}CBCTSimulated"), *root.glob(f"*/{part}CBCTSimulated")][:1]:
            cts = {_stem(ct).rpartition("-")[2]: ct for ct in _images(folder.parent / f"{part}CTAlignedToCBCT")}
            for level in sorted(folder.glob("[0-9]*/")):
                for cbct in _images(level):
                    number = _stem(cbct).rpartition("-")[2]
                    if number not in cts:
                        raise InputError(f"{cbct} has no CT in {part}CTAlignedToCBCT. Complete the download.")
                    yield Case(f"volume-{number}", number, cts[number], cbct, views=int(level.name))
            return


def _case_folders(root: Path) -> Iterator[Case]:
    """SynthRAD 2023 and 2025, and any folders that hold a `cbct` and a `ct` or `planning_ct`, as files or DICOM."""
    for folder in _folders(root):
        entries = {_stem(path).lower(): path for path in [*folder.glob("*/"), *folder.glob("*.zip"), *_images(folder)]}
        ct = next((entries[name] for name in ("ct_def", "ct", "planning_ct") if name in entries), None)
        if "cbct" in entries and ct is None:
            raise InputError(f"{folder} holds a CBCT but no ct or planning_ct. Add it, or move that folder away.")
        if "cbct" in entries and ct is not None:
            name = folder.resolve().name
            yield Case(name, name, ct, entries["cbct"], entries.get("mask"))


def _pancreatic(root: Path) -> Iterator[Case]:
    """Each CBCT that the data set's authors aligned, with the planning CT whose frame of reference it was given."""
    for patient in (folder for folder in _folders(root) if re.fullmatch(r"Pancreas-CT-CB_\d+", folder.name)):
        from cbctkit.io.dicom.files import dicom_files

        series = {}
        for folder in sorted({file.parent for file in patient.rglob("*.dcm")}):
            with dicom_files(min(folder.glob("*.dcm"))) as files:
                if (header := files[0].header()).get("Modality") == "CT":
                    series[folder] = header
        aligned = [folder for folder in series if str(series[folder].get("SeriesDescription")).startswith("Aligned")]
        for number, cbct in enumerate(aligned, start=1):
            planning = [
                folder
                for folder, header in series.items()
                if folder not in aligned
                and header.get("FrameOfReferenceUID") == series[cbct].get("FrameOfReferenceUID")
                and "varian" not in str(header.get("Manufacturer")).lower()
            ]
            if len(planning) != 1:
                raise InputError(f"{cbct} has {len(planning)} planning CTs in its frame. Pair them in a datalist.json.")
            yield Case(f"{patient.name}-{number}", patient.name, planning[0], cbct)


def _plain_cts(root: Path) -> Iterator[Case]:
    """Files whose names differ only by an ending such as `_a` and `_b` are one patient."""
    for ct in _images(root):
        yield Case(_stem(ct), re.sub(r"(?<=\d)_[a-z]$", "", _stem(ct)), ct)
