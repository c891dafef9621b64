import json
from copy import deepcopy

import numpy as np
import pytest
import torch

from cbctkit.errors import InputError
from cbctkit.geometry import Alignment, Grid
from cbctkit.images import Volume, resample
from cbctkit.io import read_volume
from cbctkit.metrics import mae
from sct_fusion import composition
from sct_fusion.evaluation.scores import MeasuredReference
from sct_fusion.methods import fuse, synthesize
from sct_fusion.network import FusionNetwork
from sct_fusion.preparation import WorkingCbct, WorkingPair
from sct_fusion.quality import depth_change_mm


def on_cbct(result, patient):
    return resample(result.volume, patient.cbct.grid).data


def body_error(result, patient):
    return mae(on_cbct(result, patient), patient.truth.data, patient.field & (patient.truth.data > -900))


def test_shipped_weights_beat_the_classical_methods(patient, learned):
    for method in ("corrected-cbct", "deformed-ct"):
        rival = synthesize(patient.cbct, patient.planning_ct, method=method, alignment=learned.alignment)
        assert body_error(learned, patient) < 0.8 * body_error(rival, patient)
    assert body_error(learned, patient) < 35


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_what_the_cpu_does(patient, learned, shipped_fusion):
    found = synthesize(patient.cbct.to("cuda"), patient.planning_ct.to("cuda"), network=deepcopy(shipped_fusion).cuda())
    assert mae(on_cbct(found, patient).cpu(), on_cbct(learned, patient), patient.field) < 3


def test_no_layer_of_the_shipped_network_is_dead(patient, shipped_fusion, least_activity):
    assert least_activity(shipped_fusion, lambda: synthesize(patient.cbct, network=shipped_fusion)) > 0.02


def test_todays_gas_and_implant_are_kept_and_yesterdays_gas_is_not(patient, learned):
    hu, source = on_cbct(learned, patient), resample(learned.maps["source"], patient.cbct.grid).data
    assert hu[patient.gas].mean() < -850
    assert hu[patient.implant].mean() > 1300
    assert mae(hu, patient.truth.data, patient.old_gas) < 60
    assert source[patient.gas].mean() > 0.8
    assert resample(learned.maps["change"], patient.cbct.grid).data[patient.gas].mean() < -700


def test_planning_ct_fills_in_on_the_cbcts_lattice(patient, learned):
    grid = learned.volume.grid
    lattice = patient.cbct.grid.world_to_voxel @ grid.voxel_to_world
    np.testing.assert_allclose(lattice[:3, :3], np.eye(3), atol=1e-9)
    np.testing.assert_allclose(lattice[:3, 3], lattice[:3, 3].round(), atol=1e-6)
    deformed = resample(patient.planning_ct, grid, learned.alignment).data
    outside = resample(learned.maps["field_of_view"], grid, fill=0).data == 0
    torch.testing.assert_close(learned.volume.data[outside], deformed[outside].clamp(min=-1000))
    planned_mm3 = int((patient.planning_ct.data > -500).sum()) * patient.planning_ct.grid.spacing_mm.prod()
    assert int((learned.volume.data > -500).sum()) * grid.spacing_mm.prod() == pytest.approx(planned_mm3, rel=0.1)


def test_findings_are_complete_and_ready_for_json(learned):
    assert set(learned.measurements) == {"rigid", "deformation", "tissue_hu", "change"}
    assert {"jacobian", "source", "change", "wepl_change_mm", "rigid_ct", "deformed_ct"} < set(learned.maps)
    assert {check.name for check in learned.checks if check.passed} >= {"registration", "soft tissue"}
    json.dumps([learned.measurements, learned.settings, [vars(check) for check in learned.checks]], allow_nan=False)


def test_it_works_without_a_planning_ct(patient, shipped_fusion):
    result = synthesize(patient.cbct, network=shipped_fusion)
    assert result.volume.grid.matches(patient.cbct.grid)
    assert body_error(result, patient) < 100
    assert not all(check.passed for check in result.checks)


def test_axis_order_and_grey_scale_do_not_matter(patient, learned, shipped_fusion):
    swap = np.array([[0, -1, 0, patient.cbct.grid.shape[0] - 1], [0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
    data = 3 * patient.cbct.data.flip(0).permute(2, 0, 1) / patient.cbct.data.max() + 1
    cbct = Volume(data, Grid(data.shape, patient.cbct.grid.voxel_to_world @ swap))
    result = synthesize(cbct, patient.planning_ct, network=shipped_fusion, alignment=learned.alignment)
    assert mae(on_cbct(result, patient), on_cbct(learned, patient)) < 3


def test_detail_finer_than_the_working_grid_survives():
    grid = Grid.centered((160, 160, 12), (0.5, 0.5, 3))
    x, y, _ = grid.points().unbind(dim=-1)
    bars = 80 * torch.sin(2 * torch.pi * x / 2).sign()
    cbct = Volume(torch.where((x / 36) ** 2 + (y / 22) ** 2 < 1, bars, -1000), grid)
    result = synthesize(cbct, method="corrected-cbct").volume
    assert mae(result.data, cbct.data, (x**2 + y**2 < 15**2) & (grid.points()[..., 2].abs() < 10)) < 15


def test_tiles_give_the_same_result_as_the_whole(shipped_fusion, monkeypatch):
    monkeypatch.setattr("cbctkit.workflows.devices.has_bfloat16", lambda device: False)
    images = 300 * torch.randn(5, 203, 14, 9, generator=torch.Generator().manual_seed(0))
    images[3:] = 1
    whole, tiled = shipped_fusion.predict(images), shipped_fusion.predict(images, tile_voxels=1)
    torch.testing.assert_close(tiled[0], whole[0], atol=0.05, rtol=1e-4)


def test_a_bright_line_is_kept_as_metal_except_at_the_fields_wall():
    grid = Grid.centered((60, 60, 8), 2)
    radius = grid.points()[..., :2].norm(dim=-1)
    field, rim, stent = radius < 55, (radius > 53) & (radius < 55), (radius > 8) & (radius < 10)
    tissue, cbct = torch.zeros(grid.shape), 1500.0 * (rim | stent)
    pair = WorkingPair(WorkingCbct(Volume(cbct, grid), field, 1, 0), tissue, field, None, cbct)
    hu, _ = composition.with_new_metal(pair, tissue, tissue)
    assert hu[stent].min() > 1400
    assert hu[rim].max() == 0


def test_changed_gas_counts_up_to_the_fields_wall_but_a_dark_rim_does_not():
    grid = Grid.centered((110, 110, 12), 2)
    x, y, _ = grid.points().unbind(-1)
    radius, field = torch.hypot(x, y), torch.hypot(x, y) < 55
    new, gone = (field & (torch.hypot(x - center, y) < 14) for center in (48, -48))
    rim = field & (radius > 51) & (y > 30)
    ct, cbct = -1000.0 * (gone | (radius > 100)), -1000.0 * (new | rim | ~field)
    pair = WorkingPair(WorkingCbct(Volume(cbct, grid), field, 1, 0), ct, torch.ones_like(field), None, cbct)
    hu, _ = fuse(pair, "corrected-cbct")
    assert hu[new].max() < -990
    assert hu[gone].min() > -10
    assert hu[rim].min() > -100


def test_an_oversized_result_is_cut_to_the_limit(monkeypatch):
    monkeypatch.setattr(composition, "MAX_VOXELS", 100_000)
    cbct, planning_ct = Grid.centered(20, 1), Grid.centered(50, 2)
    grid, whole = composition.output_grid(cbct, planning_ct, Alignment())
    assert not whole
    assert 50_000 < np.prod(grid.shape) <= 100_000


def test_depth_change_behind_a_slab_of_air():
    water = Volume(torch.zeros(2, 10, 2), Grid.centered((2, 10, 2), 2), "HU")
    hollow = water.data.clone()
    hollow[:, 5:8] = -1000
    assert depth_change_mm(water.with_data(hollow), water.data)[0, [9, 0], 0].tolist() == [0, -6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "magic"}, "Unknown method"),
        ({"method": "learned"}, "needs a network"),
        ({"method": "deformed-ct"}, "needs a planning CT"),
        ({"method": "corrected-cbct", "stiffness": 0}, "stiffness"),
        ({"network": FusionNetwork(), "planning_ct": Volume(torch.ones(8, 8, 8), Grid.centered(8, 1), "HU")}, "in HU"),
    ],
)
def test_bad_input_is_refused(patient, options, message):
    with pytest.raises(InputError, match=message):
        synthesize(patient.cbct, **options)


def test_real_pair_has_true_hu_and_todays_gas_and_metal(data_dir, shipped_fusion):
    cbct, planning_ct = (read_volume(data_dir / "pancreas" / f"{name}.nii.gz") for name in ("cbct", "planning_ct"))
    result = synthesize(cbct, planning_ct, network=shipped_fusion)
    scores = MeasuredReference(cbct, planning_ct, {}).scores(result.volume, result.alignment)
    assert abs(scores["soft_tissue_hu"]) < 20
    assert scores["gas_kept"] > 0.85
    assert scores["metal_kept"] > 0.85
