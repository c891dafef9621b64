"""Structures that were drawn on both a CBCT and its planning CT."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sct_fusion.paper.layouts import Case

if TYPE_CHECKING:
    from cbctkit.io.dicom.contours import Region


def paired_structures(case: Case) -> "dict[str, tuple[Region, Region]]":
    """(on the CBCT, on the planning CT) for each name that they share, apart from an ending `_CBCT` or `_planCT`."""
    on_cbct, on_ct = (_structures(path) if path else {} for path in (case.cbct, case.ct))
    return {name: (region, on_ct[name]) for name, region in on_cbct.items() if name in on_ct}


def _structures(image: Path) -> "dict[str, Region]":
    """From the RTSTRUCT in the DICOM folder or zip `image`, or in NAME_dicom.zip beside the file NAME.nii.gz."""
    source = (
        image if image.is_dir() or image.suffix == ".zip" else image.parent / f"{image.name.split('.')[0]}_dicom.zip"
    )
    if not source.exists():
        return {}
    from cbctkit.io.dicom.contours import Region
    from cbctkit.io.dicom.files import dicom_files

    with dicom_files(source) as files:
        sets = [header for file in files if (header := file.header()).get("Modality") == "RTSTRUCT"]
    regions = {}
    for structure_set in sets[:1]:
        names = {roi.ROINumber: str(roi.ROIName) for roi in structure_set.StructureSetROISequence}
        for roi in structure_set.ROIContourSequence:
            outlines = [np.reshape(each.ContourData, (-1, 3)).astype(float) for each in roi.get("ContourSequence", [])]
            polygons = [outline * (-1, -1, 1) for outline in outlines if len(outline) > 2]
            depths = np.unique([polygon[0, 2].round(2) for polygon in polygons])
            if len(depths) > 1:
                slices = np.arange(depths[0], depths[-1] + 0.1, np.median(np.diff(depths)))
                name = re.sub(r"_(CBCT|planCT)$", "", names[roi.ReferencedROINumber])
                regions[name] = Region.from_polygons(polygons, np.eye(4), slices)
    return regions
