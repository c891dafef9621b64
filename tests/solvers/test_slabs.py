import numpy as np
import pytest

from cbctkit.errors import InputError
from cbctkit.geometry import Grid
from cbctkit.images import Scan
from cbctkit.simulation import Physics, simulate, torso_phantom
from cbctkit.solvers import tv
from cbctkit.solvers.primal_dual import minimize_tv
from cbctkit.solvers.setup import Setup
from cbctkit.solvers.slabs import solve


@pytest.mark.parametrize(("orbit", "transposed"), [("circle", False), ("saddle", True), ("helix", False)])
def test_slabs_are_as_good_as_the_whole_in_every_slice(orbit, transposed, monkeypatch):
    phantom = torso_phantom(Grid.centered((64, 48, 200), (5.6, 5.6, 1.5)), seed=3)
    scan, truth = simulate(phantom, orbit=orbit, views=32, physics=Physics(1e5), voxel_mm=(11.2, 11.2, 3))
    if transposed:
        scan = Scan(scan.data.transpose(1, 2), scan.trajectory.transposed())
    setup, sizes = Setup.of(scan, truth.grid), []

    def solver(problem):
        sizes.append(np.prod(problem.grid.shape))
        return minimize_tv(problem, 40, coarse_epochs=40)

    whole = solve(setup, solver)
    monkeypatch.setenv("CBCTKIT_MEMORY_GB", f"{0.85e-9 * (60 * sizes[0] + 16 * setup.scan.data.numel()):f}")
    pieced = solve(setup, solver)
    assert len(sizes) > 3 and max(sizes[1:]) < 0.7 * sizes[0]
    errors = [(each.data - truth.data).square().mean(dim=(0, 1)).sqrt() for each in (whole, pieced)]
    assert errors[1].mean() < 1.05 * errors[0].mean()
    assert (errors[1] < errors[0] + 0.3 * errors[0].mean()).all()


@pytest.mark.parametrize(
    ("budget", "message"), [("0.0001", "even in slabs"), ("8 GB", "positive number"), ("0", "positive")]
)
def test_an_unusable_budget_is_refused(budget, message, monkeypatch):
    scan, truth = simulate(torso_phantom(Grid.centered(24, 14)), views=8)
    monkeypatch.setenv("CBCTKIT_MEMORY_GB", budget)
    with pytest.raises(InputError, match=message):
        tv(scan, truth.grid)
