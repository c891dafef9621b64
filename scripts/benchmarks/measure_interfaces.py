"""Wall seconds and peak memory of both default methods through each interface, as a Markdown table.

It needs Linux, curl, and the hosts that tests/hosts/build_environments makes. It imports nothing large, because a
child's peak memory starts at its parent's.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("cbctkit")
RECON, FUSION = "trajectory_cbct_recon", "sct_stn_fusion"


def measured(*command: object, memory: bool = True, **variables: object) -> str:
    """Runs in a new, empty folder."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        environment, start = os.environ | {name: str(value) for name, value in variables.items()}, time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = f"{time.perf_counter() - start:.1f}"
        if status:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read()}")
    return f"{seconds} ({usage.ru_maxrss * 1024 / 1e9:.1f} GB)" if memory else seconds


@contextmanager
def label_server(app: Path) -> Iterator[str]:
    """The address of MONAI Label's stock app, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    programs, address = ROOT / ".hosts/label/bin", f"http://127.0.0.1:{port}"
    options = f"-m monailabel.main start_server --app . --studies studies --host 127.0.0.1 --port {port}"
    options += f" --conf models {FUSION},{RECON} --conf zoo_source local --conf sam2 false"
    (app / "studies").mkdir()
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    with (app / "server.log").open("w") as log:
        server = subprocess.Popen(["python", *options.split()], cwd=app, env=environment, stdout=log, stderr=log)
    try:
        measured("curl", "--noproxy", "*", "--retry-connrefused", "--retry", 120, "--retry-delay", 1, address)
        yield address
    finally:
        server.terminate()
        server.wait()


def interfaces(case: Path, bundles: Path, address: str, *, warm_up: bool) -> Iterator[str]:
    """The command, the bundle runner, Label and Deploy. Label gets NIfTI where the others get DICOM."""
    if (case / "cbct").exists():
        bundle, action, files = FUSION, "synthesize", {role: case / role for role in ("cbct", "planning_ct")}
        uploads = [case.with_name(f"{case.name} {role}.nii.gz") for role in files]
    else:
        uploads = [case / "projections.mha", case / "geometry.xml"]
        bundle, action, files = RECON, "reconstruct", {path.stem: path for path in uploads}
    (first, main), (second, other) = files.items()
    config = bundles / bundle / "configs/inference.json"
    upload = "--form", f"file=@{uploads[0]}", "--form", f"label=@{uploads[1]}", "--output", "answer"
    (runtime,) = ROOT.glob(".hosts/deploy/lib/python*/site-packages/nvidia/cu13/lib")
    deploy = ROOT / ".hosts/deploy/bin/python", ROOT / "scripts/deploy/app.py", "--bundle", bundles / bundle
    runner = sys.executable, "-m", "monai.bundle", "run", "--config_file", config
    for job in (
        partial(measured, COMMAND, action, main, f"--{second.replace('_', '-')}", other),
        partial(measured, *runner, f"--{first}", main, f"--{second}", other),
        partial(
            measured, "curl", "-f", "--noproxy", "*", *upload, f"{address}/infer/{bundle}?output=image", memory=False
        ),
        partial(measured, *deploy, "-i", case, "-o", "out", LD_LIBRARY_PATH=runtime),
    ):
        if warm_up:
            job()
        yield job()


def others(small_scan: Path) -> Iterator[tuple[str, str]]:
    yield "`cbctkit --help`", measured(COMMAND, "--help", memory=False)
    fdk = COMMAND, "reconstruct", small_scan / "projections.mha", "--geometry", small_scan / "geometry.xml"
    yield "FDK of the small scan", measured(*fdk, "--method", "fdk")
    yield "the same, compiling the kernels", measured(*fdk, "--method", "fdk", NUMBA_CACHE_DIR="cache")
    volume = next(small_scan.parent.glob("*131*planning_ct.nii.gz"))
    yield "`cbctkit simulate`, 128 views of 171 × 171 × 61 voxels", measured(COMMAND, "simulate", volume)
    yield "`cbctkit demo`", measured(COMMAND, "demo")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        writer = [sys.executable, str(Path(__file__).with_name("interface_cases.py")), name]
        cases = dict(line.split("\t") for line in subprocess.check_output(writer, encoding="utf-8").splitlines())
        app = shutil.copytree(ROOT / ".hosts/label/monailabel/sample-apps/monaibundle", folder / "app")
        measured(COMMAND, "pack", "--out", folder / "zips")
        for archive in folder.glob("zips/*.zip"):
            shutil.unpack_archive(archive, app / "model")
        print("| input | Python | `cbctkit` | bundle runner | Label | Deploy |\n|---|---|---|---|---|---|")
        with label_server(app) as address:
            for number, (case, in_memory) in enumerate(cases.items()):
                cells = interfaces(folder / case, app / "model", address, warm_up=number == 0)
                print(f"| {case} | {in_memory} | {' | '.join(cells)} |", flush=True)
        print("\n| job | seconds |\n|---|---|")
        for job, figure in others(folder / next(iter(cases))):
            print(f"| {job} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
