"""MONAI Deploy operators for both bundles. An unpacked bundle must be on the path: it brings cbctkit along."""

from pathlib import Path
from typing import Any

import torch
from monai.deploy.core import AppContext, Fragment, Image, IOType, Operator, OperatorSpec
from monai.deploy.operators.monai_bundle_inference_operator import IOMapping, MonaiBundleInferenceOperator

from cbctkit.errors import InputError
from cbctkit.geometry import Grid
from cbctkit.images import Volume
from cbctkit.io import open_volume, output_folder, read_scan, write_dicom, write_volume
from cbctkit.workflows.display import say
from cbctkit.workflows.inference import named


class BundleOperator(MonaiBundleInferenceOperator):
    """The SDK's bundle operator, but "pred" keeps its float values and its own affine, and is (i, j, k)."""

    def __init__(self, fragment: Fragment, *, bundle: Path, inputs: tuple[str, ...], name: str) -> None:
        super().__init__(
            fragment,
            app_context=AppContext({}),
            input_mapping=[IOMapping(port, Image, IOType.IN_MEMORY) for port in inputs],
            output_mapping=[IOMapping("pred", Image, IOType.IN_MEMORY)],
            bundle_path=bundle,
            name=name,
        )

    def _send_output(self, value: Any, name: str, metadata: dict, op_output: Any, context: Any) -> None:
        op_output.emit(Image(value.as_tensor()[0].cpu().numpy(), dict(value.meta)), name)


class FolderOperator(Operator):
    """An operator with a folder, and the ports that its class lists."""

    receives: tuple[str, ...] = ()
    emits: tuple[str, ...] = ()

    def __init__(self, fragment: Fragment, *conditions: Any, folder: Path, name: str) -> None:
        self.folder = folder
        super().__init__(fragment, *conditions, name=name)

    def setup(self, spec: OperatorSpec) -> None:
        for port in self.receives:
            spec.input(port)
        for port in self.emits:
            spec.output(port)

    def entry(self, name: str) -> Path:
        if (path := named(self.folder, name)) is None:
            raise InputError(f"{self.folder} must hold a file or folder called {name}.")
        return path


class ReadSeriesPair(FolderOperator):
    """Reads cbct/ and planning_ct/. The SDK's own reader swaps the spacings of pixels that are not square."""

    emits = ("image", "planning_ct", "sources")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        files = open_volume(self.entry("cbct")), open_volume(self.entry("planning_ct"), unit="HU")
        if files[0].dicom is None:
            raise InputError("The CBCT must be a DICOM series: the result takes its patient and study from it.")
        for port, file in zip(self.emits, files, strict=False):
            metadata = {"affine": torch.tensor(file.volume.grid.voxel_to_world), "unit": file.volume.unit}
            op_output.emit(Image(file.volume.data.numpy(), metadata), port)
        op_output.emit(files, "sources")


class WriteSeries(FolderOperator):
    """Writes dicom/: the synthetic CT series, its registration and the planning CT's contours."""

    receives = ("pred", "sources")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        image, (cbct, planning_ct) = op_input.receive("pred"), op_input.receive("sources")
        alignment, method = image.metadata()["alignment"], image.metadata()["settings"]["method"]
        with output_folder(self.folder) as folder:
            checks = write_dicom(
                folder / "dicom",
                _volume(image),
                cbct.dicom,
                planning_ct=planning_ct.dicom,
                alignment=alignment,
                description=method,
            )
        _warn(cbct.checks + planning_ct.checks + image.metadata()["checks"] + checks)


class ReadScan(FolderOperator):
    """Reads projections.* and geometry.*. The trajectory travels in the image's metadata."""

    emits = ("image",)

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        scan = read_scan(self.entry("projections"), self.entry("geometry"))
        op_output.emit(Image(scan.data.numpy(), {"trajectory": scan.trajectory}), "image")


class WriteVolume(FolderOperator):
    """Writes volume.nii.gz."""

    receives = ("pred",)

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        image = op_input.receive("pred")
        with output_folder(self.folder) as folder:
            write_volume(_volume(image), folder / "volume.nii.gz")
        _warn(image.metadata()["checks"])


def _volume(image: Image) -> Volume:
    data, metadata = torch.from_numpy(image.asnumpy()), image.metadata()
    return Volume(data, Grid(data.shape, metadata["affine"]), metadata["unit"])


def _warn(checks: list[Any]) -> None:
    for check in checks:
        if not check.passed:
            say(f"Warning: {check.message}")
