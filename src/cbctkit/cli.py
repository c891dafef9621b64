"""The `cbctkit` command. Each command imports what it needs, so that `--help` answers at once."""

import gc
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import cbctkit
from cbctkit.errors import InputError

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

Out = Annotated[Path, Option("--out", "-o", metavar="DIR", help="The folder to write into.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results in that folder.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default CUDA where there is one.")]
Weights = Annotated[Path | None, Option(help="Weights for the learned method, in place of the shipped ones.")]
Cases = Annotated[Path | None, Option(metavar="DIR", help="A folder with one subfolder for each case.")]
VoxelMm = Annotated[float | None, Option(help="The voxel size. By default it follows from the input.")]


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Show the version.")] = False
) -> None:
    """Cone-beam CT reconstruction for any trajectory, and synthetic CT. Research software, not a medical device."""
    if context.invoked_subcommand is None:
        print(f"cbctkit {cbctkit.__version__}" if version else context.get_help())


@app.command()
def reconstruct(
    projections: Annotated[Path | None, Argument(help="MHA, NIfTI, NRRD, NumPy, TIFF, or a folder of views.")] = None,
    geometry: Annotated[Path | None, Option(help="RTK XML, ASTRA table, 3×4 matrices, or a YAML circle.")] = None,
    out: Out = Path("output/reconstruct"),
    method: Annotated[str, Option(help="learned, fdk, cgls or tv.")] = "learned",
    voxel_mm: VoxelMm = None,
    like: Annotated[Path | None, Option(metavar="VOLUME", help="Use this volume's grid.")] = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Correct the detector's pose from the data.")] = False,
    hu: Annotated[bool, Option("--hu", help="Write HU, and not attenuation per mm.")] = False,
    water_per_mm: Annotated[float, Option(help="Water's attenuation, for --hu.")] = 0.02,
    flat: Annotated[Path | None, Option(help="Flat field, if the projections are raw counts.")] = None,
    dark: Annotated[Path | None, Option(help="Dark field, for raw counts.")] = None,
    air: Annotated[str | None, Option(metavar="COUNT", help="Air's count, or auto, in place of --flat.")] = None,
    pixel_mm: Annotated[float | None, Option(help="The pixel pitch, where no file states it.")] = None,
    patient_position: Annotated[str | None, Option(help="HFS, FFP, ...: write in the patient's frame.")] = None,
    dataset_dir: Cases = None,
    weights: Weights = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Reconstruct a volume from projections and their geometry."""
    from cbctkit.workflows.inference import Inference, find_cases
    from trajectory_recon.hosting.job import ReconstructionJob

    job = ReconstructionJob(
        method=method,
        voxel_mm=voxel_mm,
        calibrate=calibrate,
        hu=hu,
        water_per_mm=water_per_mm,
        air=air,
        pixel_mm=pixel_mm,
        patient_position=patient_position,
        weights=weights,
        device=device,
        overwrite=overwrite,
    )
    files = {"projections": projections, "geometry": geometry, "flat": flat, "dark": dark, "like": like}
    Inference(job=job, files=files, cases=find_cases(dataset_dir, "projections"), output_dir=out).run()


@app.command()
def synthesize(
    cbct: Annotated[Path | None, Argument(help="NIfTI, MHA, NRRD, or DICOM as a folder, zip or file.")] = None,
    planning_ct: Annotated[Path | None, Option(metavar="CT", help="The same patient's CT, in HU.")] = None,
    out: Out = Path("output/synthesize"),
    method: Annotated[str, Option(help="learned, corrected-cbct or deformed-ct.")] = "learned",
    affine: Annotated[bool, Option("--affine", help="Let the registration scale and shear.")] = False,
    stiffness: Annotated[float, Option(help="Below 1 the deformation follows organs further, and artefacts.")] = 1.0,
    structures: Annotated[Path | None, Option(help="An RTSTRUCT, if it does not lie with the planning CT.")] = None,
    cbct_series: Annotated[str | None, Option(help="Which of several DICOM series is the CBCT.")] = None,
    planning_ct_series: Annotated[str | None, Option(help="Which of several is the planning CT.")] = None,
    dataset_dir: Cases = None,
    weights: Weights = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn a CBCT and its planning CT into a synthetic CT."""
    from cbctkit.workflows.inference import Inference, find_cases
    from sct_fusion.hosting.job import SynthesisJob

    job = SynthesisJob(
        method=method,
        affine=affine,
        stiffness=stiffness,
        cbct_series=cbct_series,
        planning_ct_series=planning_ct_series,
        weights=weights,
        device=device,
        overwrite=overwrite,
    )
    files = {"cbct": cbct, "planning_ct": planning_ct, "structures": structures}
    Inference(job=job, files=files, cases=find_cases(dataset_dir, "cbct"), output_dir=out).run()


@app.command()
def simulate(
    volume_or_mesh: Annotated[Path, Argument(help="A volume in HU or 1/mm, or a GLB, OBJ or STL mesh.")],
    out: Out = Path("output/simulate"),
    orbit: Annotated[
        str,
        Option(
            help="circle, short-scan, offset-detector, helix, wobble, saddle, tilted-circle, dual-circle, "
            "circle-plus-line, limited-arc or shifted-circle."
        ),
    ] = "circle",
    views: Annotated[int, Option(help="The number of projections.")] = 128,
    voxel_mm: VoxelMm = None,
    field: Annotated[float, Option(help="The field of view over the object's width; below 1 truncates.")] = 1.0,
    photons: Annotated[float | None, Option(help="Photons per pixel in air. By default there is no noise.")] = None,
    electronic_noise: Annotated[float, Option(help="Its standard deviation, in photons.")] = 0.0,
    scatter: Annotated[float, Option(help="Its strength; 0.05 to 0.3 is usual.")] = 0.0,
    beam_hardening: Annotated[float, Option(help="Its strength; 0.2 is usual.")] = 0.0,
    motion_mm: Annotated[float, Option(help="The amplitude of breathing motion.")] = 0.0,
    jitter_px: Annotated[float, Option(help="The standard deviation of the detector's shift in each view.")] = 0.0,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same scan.")] = 0,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Simulate a cone-beam scan of a volume or a mesh."""
    from cbctkit.progress import shown_by
    from cbctkit.simulation import Physics
    from cbctkit.workflows.display import bars
    from cbctkit.workflows.simulating import SIMULATION_FILES, simulate_files

    physics = Physics(photons, electronic_noise, scatter, beam_hardening, motion_mm, jitter_px)
    options = {"orbit": orbit, "views": views, "physics": physics, "voxel_mm": voxel_mm, "field": field, "seed": seed}
    with shown_by(bars):
        simulate_files(volume_or_mesh, out, overwrite=overwrite, device=device, **options)
    print(f"Wrote {', '.join(SIMULATION_FILES)} into {out}")


@app.command()
def demo(out: Out = Path("output/demo"), device: Device = None, overwrite: Overwrite = False) -> None:
    """Run the whole chain on a built-in phantom."""
    from cbctkit import api
    from cbctkit.progress import shown_by
    from cbctkit.workflows.display import bars

    with shown_by(bars):
        summary = api.demo(out, device=device, overwrite=overwrite)
    for title, rows in summary.measurements.items():
        print(f"The {title}: {', '.join(f'{name} {value:.0f}' for name, value in rows.items())}")
    print(f"The report is {(out / 'report.html').resolve()}")


@app.command()
def pack(out: Out = Path("dist"), overwrite: Overwrite = False) -> None:
    """Write each bundle as a self-contained zip archive."""
    from cbctkit import api

    for archive in api.pack(out, overwrite=overwrite):
        print(f"Wrote {archive}")


def main() -> None:
    """Run a command. Bad input gets one line and a non-zero exit code."""
    gc.set_threshold(50_000)  # collecting among PyTorch's many objects slows its import
    try:
        status = app(standalone_mode=False)
    except typer.TyperException as error:
        print(f"Error: {error.format_message()}", file=sys.stderr)
        status = 2
    except (InputError, OSError, MemoryError) as error:
        print(f"Error: {error}", file=sys.stderr)
        status = 1
    if "triton" not in sys.modules:  # it would report its objects as leaks
        gc.freeze()  # skips the last collection, which takes half a second
    sys.exit(status)
