"""From projections and their geometry on disk to a folder with the volume."""

from dataclasses import dataclass
from pathlib import Path

from cbctkit.geometry import Grid
from cbctkit.images import WATER_PER_MM, Scan
from cbctkit.io import open_scan, read_volume, write_volume
from cbctkit.reports import Summary
from cbctkit.workflows.jobs import Files, Job, require_positive
from cbctkit.workflows.timing import timed
from trajectory_recon.hosting.figures import figures
from trajectory_recon.methods import METHODS, Reconstruction, reconstruct
from trajectory_recon.network import UnrolledNetwork


@dataclass(frozen=True, kw_only=True)
class ReconstructionJob(Job):
    """`run(output_dir, projections=, geometry=, flat=, dark=, like=)` takes paths; the first two are required.

    The grid is that of the volume `like`, or follows from the scan. With `hu` the result is in HU, where water is
    `water_per_mm`. `air`, `pixel_mm` and `patient_position` are those of `cbctkit.io.open_scan`.
    """

    voxel_mm: float | None = None
    calibrate: bool = False
    hu: bool = False
    water_per_mm: float = WATER_PER_MM
    air: float | str | None = None
    pixel_mm: float | tuple[float, float] | None = None
    patient_position: str | None = None

    bundle_root = Path(__file__).parents[2]
    methods = METHODS
    new_network = UnrolledNetwork
    required_files = ("projections", "geometry")
    optional_files = ("flat", "dark", "like")
    products = ("volume.nii.gz",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(voxel_mm=self.voxel_mm, water_per_mm=self.water_per_mm)

    def compute(self, scan: Scan, grid: Grid | None) -> Reconstruction:
        scan, network = scan.to(self.selected_device), self.trained_network
        return reconstruct(
            scan, grid, method=self.method, network=network, voxel_mm=self.voxel_mm, calibrate=self.calibrate
        )

    def _produce(self, files: Files, folder: Path) -> Summary:
        timings: dict[str, float] = {}
        with timed(timings, "reading"):
            opened = open_scan(
                files["projections"],
                files["geometry"],
                flat=files.get("flat"),
                dark=files.get("dark"),
                air=self.air,
                pixel_mm=self.pixel_mm,
                patient_position=self.patient_position,
            )
            grid = read_volume(files["like"], unit="arbitrary").grid if "like" in files else None
        with timed(timings, "reconstruction"):
            result = self.compute(opened.scan, grid)
        with timed(timings, "writing"):
            volume = result.volume.to_hu(self.water_per_mm) if self.hu else result.volume
            write_volume(volume, folder / "volume.nii.gz")
        with timed(timings, "pictures"):
            pictures = figures(volume, result)
        return Summary(
            title="Reconstruction",
            method=self.method,
            settings=result.settings | {"unit": volume.unit},
            checks=opened.checks + result.checks,
            curves={"view_residuals": result.view_residuals},
            timings=timings,
            figures=pictures,
        )
