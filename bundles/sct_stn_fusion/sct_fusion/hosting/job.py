"""From a CBCT and its planning CT on disk to a folder with the synthetic CT."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cbctkit.checks import Check
from cbctkit.errors import InputError
from cbctkit.images import Volume
from cbctkit.io import VolumeFile, open_volume, write_alignment, write_dicom, write_volume
from cbctkit.reports import Summary
from cbctkit.workflows.jobs import Files, Job
from cbctkit.workflows.timing import timed
from sct_fusion.hosting.figures import figures
from sct_fusion.methods import METHODS, Synthesis, synthesize
from sct_fusion.network import FusionNetwork

_FINEST_FIELD_MM = 4.0  # the deformation is smooth, and on a clinical lattice its file would take gigabytes


@dataclass(frozen=True, kw_only=True)
class SynthesisJob(Job):
    """`run(output_dir, cbct=, planning_ct=, structures=)` takes paths; only the CBCT is required.

    With `affine` the registration may scale and shear, and with a `stiffness` below 1 it follows organs further.
    The two series options pick one of several DICOM series.
    """

    affine: bool = False
    stiffness: float = 1.0
    cbct_series: str | int | None = None
    planning_ct_series: str | int | None = None

    bundle_root = Path(__file__).parents[2]
    methods = METHODS
    new_network = FusionNetwork
    required_files = ("cbct",)
    optional_files = ("planning_ct", "structures")
    products = ("sct.nii.gz", "rigid.tfm", "deformation.nii.gz", "dicom")

    def compute(self, cbct: Volume, planning_ct: Volume | None) -> Synthesis:
        device = self.selected_device
        planning_ct = planning_ct and planning_ct.to(device)
        options: dict[str, Any] = {"method": self.method, "affine": self.affine, "stiffness": self.stiffness}
        return synthesize(cbct.to(device), planning_ct, network=self.trained_network, **options)

    def _produce(self, files: Files, folder: Path) -> Summary:
        timings: dict[str, float] = {}
        with timed(timings, "reading"):
            cbct, planning_ct = self._open(files)
        result = self.compute(cbct.volume, planning_ct.volume if planning_ct else None)
        timings |= result.timings
        checks = _about("CBCT", cbct) + _about("planning CT", planning_ct) + result.checks
        with timed(timings, "writing"):
            checks += self._write(result, cbct, planning_ct, files.get("structures"), folder)
        with timed(timings, "pictures"):
            pictures = figures(cbct.volume, result)
        return Summary(
            title="Synthetic CT",
            method=self.method,
            settings=result.settings | {"planning_ct": planning_ct is not None, "shape": result.volume.grid.shape},
            checks=checks,
            measurements=result.measurements,
            timings=timings,
            figures=pictures,
        )

    def _open(self, files: Files) -> tuple[VolumeFile, VolumeFile | None]:
        cbct, planning_ct = open_volume(files["cbct"], series=self.cbct_series), None
        if "planning_ct" in files:
            planning_ct = open_volume(files["planning_ct"], unit="HU", series=self.planning_ct_series)
        if "structures" in files and not (cbct.dicom and planning_ct and planning_ct.dicom):
            raise InputError("Contours are carried only between DICOM series. Give both images as DICOM.")
        return cbct, planning_ct

    def _write(
        self, result: Synthesis, cbct: VolumeFile, planning_ct: VolumeFile | None, structures: Path | None, folder: Path
    ) -> list[Check]:
        write_volume(result.volume, folder / "sct.nii.gz")
        if result.alignment:
            grid = result.volume.grid
            write_alignment(result.alignment, folder, grid.with_spacing(grid.spacing_mm.clip(min=_FINEST_FIELD_MM)))
        if cbct.dicom is None:
            return []
        return write_dicom(
            folder / "dicom",
            result.volume,
            cbct.dicom,
            planning_ct=planning_ct.dicom if planning_ct else None,
            alignment=result.alignment,
            structures=structures,
            description=self.method,
        )


def _about(image: str, file: VolumeFile | None) -> list[Check]:
    return [replace(check, name=f"{image} {check.name}") for check in file.checks] if file else []
