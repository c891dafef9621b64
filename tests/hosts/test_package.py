import json
import sys

import pytest


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo_with_both_default_models(shell, archives, source):
    # A new environment that borrows the dependencies, so that pip has only the package to install.
    shell(shell.python("plain"), "-m", "venv", "venv")
    (dependencies,) = shell.root.glob(".hosts/plain/lib/python*/site-packages")
    (next(shell.folder.glob("venv/lib/python*/site-packages")) / "dependencies.pth").write_text(str(dependencies))
    if source == "wheel":
        shell(sys.executable, "-m", "build", "--outdir", "dist", shell.root)
    shell(
        "venv/bin/pip",
        "install",
        *shell.folder.glob("dist/*.whl") if source == "wheel" else [f"git+{shell.root.as_uri()}"],
    )

    assert str(shell.folder / "demo/report.html") in shell("venv/bin/cbctkit", "demo", "--out", "demo").stdout
    result = json.loads((shell.folder / "demo/result.json").read_text("utf-8"))
    assert all(result[step]["weights_sha256"] for step in ("reconstruction", "synthesis"))
    (errors,) = result["measurements"].values()
    assert errors["Synthetic CT"] < 0.5 * min(errors["CBCT"], errors["Planning CT"])
    if source == "wheel":
        shell("venv/bin/cbctkit", "pack", "--out", "packed")
        assert all((shell.folder / "packed" / path.name).read_bytes() == path.read_bytes() for path in archives)
