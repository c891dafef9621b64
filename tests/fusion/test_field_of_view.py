import pytest
import torch

from cbctkit.errors import InputError
from cbctkit.geometry import Grid, Scanner, make_orbit
from cbctkit.images import Volume
from cbctkit.metrics import dice
from cbctkit.projection import Projector
from cbctkit.simulation import torso_phantom
from cbctkit.solvers.fdk import ramp_spectrum
from sct_fusion.field_of_view import find_field_of_view
from sct_fusion.preparation import working_cbct

GRID = Grid.centered((80, 80, 30), 3)
X, Y, Z = GRID.points().unbind(dim=-1)
CYLINDER = (X**2 + Y**2 < 105**2) & (Z.abs() < 33)
NOISE = 10 * torch.randn(GRID.shape, generator=torch.Generator().manual_seed(0))


def scan(body, field=CYLINDER, padding=-1000.0):
    """Air is clipped to -1000, so it looks like the usual padding."""
    return torch.where(field, torch.where(body, NOISE, -1000), padding)


@pytest.mark.parametrize("padding", [-1000.0, -3024.0])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_clipped_air_inside_the_wall_counts_as_measured(padding, order):
    values = scan(Y < 40, padding=padding).permute(order)
    found = find_field_of_view(Volume(values, Grid.centered(values.shape, 3))).data.permute(order)
    assert dice(found, CYLINDER) > 0.98
    assert found[40, 68, 15] == 1


def test_air_round_an_uncut_patient_is_measured_but_blank_slices_are_not():
    slices = Z.abs() < 33
    found = find_field_of_view(Volume(scan((X / 100) ** 2 + (Y / 55) ** 2 < 1, slices), GRID))
    assert found.data[40, 64, 15] == 1
    assert not found.data[~slices].any()


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.7, 700), (2e-5, 0.02), (3, 8000)])
def test_any_grey_scale_becomes_rough_hu(scale, offset):
    body = Y < 40
    working = working_cbct(Volume(scan(body) * scale + offset, GRID))
    assert working.scale * scale == pytest.approx(1, abs=0.02)
    assert working.scale * offset + working.offset == pytest.approx(0, abs=10)


def test_a_field_without_air_keeps_its_contrast():
    assert working_cbct(Volume(scan(CYLINDER), GRID)).scale == pytest.approx(1, abs=0.05)


def plain_fdk(patient, scanner, grid):
    """Filtered back-projection that neither continues cut rows nor masks its result."""
    trajectory = make_orbit("circle", scanner, 120)
    rows = Projector(patient.grid, trajectory)(patient.to_attenuation().data)
    filtered = torch.fft.irfft(torch.fft.rfft(rows, 256) * ramp_spectrum(256, "ramp"), 256)[..., : rows.shape[2]]
    return Volume(Projector(grid, trajectory).backproject(filtered), grid)


def test_the_bright_ring_of_a_plain_fdk_bounds_the_field():
    scanner, grid = Scanner((12, 70), 4.5), Grid.centered((90, 90, 8), 3)
    found = find_field_of_view(plain_fdk(torso_phantom(Grid.centered((120, 90, 16), 3)), scanner, grid))
    depth_mm = scanner.field_mm[1] / 2 - grid.points()[..., :2].norm(dim=-1)
    assert found.data[depth_mm > 12].all() and not found.data[depth_mm < 0].any()


def test_a_phantom_with_a_dense_shell_is_no_such_ring():
    radius = torch.hypot(X, Y)
    values = torch.where(radius < 90, 0, torch.where(radius < 99, 1200, -1000)) + NOISE
    assert find_field_of_view(Volume(values, GRID)).data.all()


def test_a_blank_volume_is_refused():
    with pytest.raises(InputError, match="blank"):
        find_field_of_view(Volume(torch.zeros(GRID.shape), GRID))
