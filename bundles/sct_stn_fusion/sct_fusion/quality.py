"""What a physicist needs to judge a synthetic CT: measurements, maps and checks."""

from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.linalg import polar
from scipy.spatial.transform import Rotation

from cbctkit.checks import Check
from cbctkit.geometry import Alignment
from cbctkit.images import Volume, enlarged, resample, smooth
from sct_fusion.filters import quantile, shrunk
from sct_fusion.preparation import WorkingPair
from sct_fusion.registration import jacobian
from sct_fusion.tissues import CLASSES_HU, body_mask

_TOLERANCE_HU = {"soft tissue": 20.0, "bone": 50.0}  # these keep a dose within about 1%
_CHANGED_HU = 250.0
_PATH_TOLERANCE_MM = 3.0
_BONE_STOPPING_PER_HU = 0.55e-3


@dataclass
class Findings:
    """`maps` are on the working grid; `measurements` holds small tables of named numbers."""

    maps: dict[str, Volume] = field(default_factory=dict)
    measurements: dict[str, dict[str, float]] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)


def stopping_power(hu: torch.Tensor) -> torch.Tensor:
    """Proton stopping power relative to water, by a generic two-piece curve; no scanner's calibration."""
    return (1 + hu.clamp(-1000, 0) / 1000) + _BONE_STOPPING_PER_HU * hu.clamp(0, 3000)


def depth_change_mm(image: Volume, reference: torch.Tensor, axis: int = 1, *, reverse: bool = True) -> torch.Tensor:
    """Water-equivalent depth of every voxel in `image` less that in `reference`; by default from the front."""
    steps = (stopping_power(image.data) - stopping_power(reference)) * float(image.grid.spacing_mm[axis])
    return steps.flip(axis).cumsum(axis).flip(axis) if reverse else steps.cumsum(axis)


def assess(
    pair: WorkingPair, hu: torch.Tensor, share: torch.Tensor, planning_ct: Volume | None, alignment: Alignment | None
) -> Findings:
    """Findings about the result `hu`, of which `share` came from the CBCT; both are on the working grid."""
    grid, result = pair.cbct.grid, Volume(hu, pair.cbct.grid, "HU")
    maps = {"field_of_view": pair.cbct.field_volume, "corrected_cbct": result.with_data(pair.corrected)}
    findings = Findings(maps | {"source": Volume(share, grid)})
    body = body_mask(result) & pair.cbct.field
    if planning_ct is None or alignment is None:
        findings.measurements["tissue_hu"] = {
            f"{name}, synthetic CT": quantile(hu[mask], 0.5) for name, mask in _classes(hu, body).items()
        }
        message = "Without a planning CT, HU are less accurate and everything outside the field of view is air."
        findings.checks.append(Check("planning CT", False, message))
        return findings
    findings.maps["rigid_ct"] = resample(planning_ct, grid, Alignment(alignment.matrix))
    findings.maps["deformed_ct"] = result.with_data(pair.ct)
    measured = pair.cbct.field & (pair.corrected > -500)
    coverage = float((measured & pair.has_ct).sum() / measured.sum().clamp(min=1))
    message = f"The planning CT covers {coverage:.0%} of the tissue in the field of view."
    advice = "" if coverage > 0.9 else " In the rest, HU are less accurate and nothing fills in outside the field."
    findings.checks.append(Check("planning CT", coverage > 0.9, message + advice, coverage))
    shared = body & pair.has_ct
    if shared.any():
        _add_motion(findings, alignment, shared)
        _add_tissues(findings, hu, pair.ct, shared)
        _add_change(findings, result, pair, shared)
    return findings


def _add_motion(findings: Findings, alignment: Alignment, body: torch.Tensor) -> None:
    grid = findings.maps["field_of_view"].grid
    turn, stretch = polar(alignment.matrix[:3, :3])
    shift_mm = alignment.matrix[:3] @ np.append(grid.center_mm, 1) - grid.center_mm
    angles_deg = Rotation.from_matrix(turn).as_euler("xyz", degrees=True)
    names = ("right (mm)", "anterior (mm)", "superior (mm)", "pitch (deg)", "roll (deg)", "yaw (deg)")
    findings.measurements["rigid"] = dict(zip(names, [*shift_mm.tolist(), *angles_deg.tolist()], strict=True))
    if not np.allclose(stretch, np.eye(3), atol=1e-4):
        findings.measurements["rigid"] |= {f"scale {axis}": float(stretch[n, n]) for n, axis in enumerate("xyz")}
    if alignment.displacement is None or alignment.grid is None:
        return
    ratios = enlarged(jacobian(alignment.displacement, alignment.grid), grid.shape)
    lengths = enlarged(alignment.displacement.norm(dim=0), grid.shape)
    findings.maps |= {"jacobian": Volume(ratios, grid), "displacement_mm": Volume(lengths, grid)}
    low, high, longest = float(ratios[body].min()), float(ratios[body].max()), float(lengths[body].max())
    findings.measurements["deformation"] = {
        "mean (mm)": float(lengths[body].mean()),
        "largest (mm)": longest,
        "least Jacobian": low,
        "greatest Jacobian": high,
    }
    message = f"Tissue moves by up to {longest:.0f} mm, and its volume changes by a factor of {low:.2f} to {high:.2f}."
    findings.checks.append(Check("deformation", low > 0.3 and high < 3 and longest < 40, message, low))


def _classes(hu: torch.Tensor, body: torch.Tensor) -> dict[str, torch.Tensor]:
    masks = {name: body & (hu > low) & (hu < high) for name, (low, high) in CLASSES_HU.items()}
    return {name: mask for name, mask in masks.items() if mask.sum() > 100}


def _add_tissues(findings: Findings, hu: torch.Tensor, ct: torch.Tensor, body: torch.Tensor) -> None:
    """Medians of both images where both show the class, and away from its edge for the checked ones."""
    table = findings.measurements["tissue_hu"] = {}
    for name, mask in _classes((hu + ct) / 2, body & ((hu - ct).abs() < _CHANGED_HU)).items():
        today, planned = quantile(hu[mask], 0.5), quantile(ct[mask], 0.5)
        table |= {f"{name}, synthetic CT": today, f"{name}, planning CT": planned}
        if name in _TOLERANCE_HU:
            message = f"The median of {name} is {today:.0f} HU, and {planned:.0f} HU in the planning CT."
            findings.checks.append(Check(name, abs(today - planned) <= _TOLERANCE_HU[name], message, today - planned))


def _add_change(findings: Findings, result: Volume, pair: WorkingPair, body: torch.Tensor) -> None:
    compared = pair.cbct.field & pair.has_ct
    change = (result.data - pair.ct) * compared
    planned = torch.where(shrunk(compared, 2), findings.maps["rigid_ct"].data, result.data)
    depth_mm = depth_change_mm(result, planned) * body
    findings.maps |= {"change": result.with_data(change), "wepl_change_mm": Volume(depth_mm, result.grid)}
    voxel_ml, lasting = float(result.grid.spacing_mm.prod()) / 1000, smooth(change, 1.0)
    mean_mm = float(depth_mm[body].abs().mean())
    findings.measurements["change"] = {
        "denser than planned (ml)": voxel_ml * int((lasting > _CHANGED_HU).sum()),
        "less dense than planned (ml)": voxel_ml * int((lasting < -_CHANGED_HU).sum()),
        "water-equivalent depth, mean (mm)": mean_mm,
        "water-equivalent depth, 95th percentile (mm)": quantile(depth_mm[body].abs(), 0.95),
    }
    message = f"Within the field, water-equivalent depth from the front has changed by {mean_mm:.1f} mm on average."
    findings.checks.append(Check("path length", mean_mm <= _PATH_TOLERANCE_MM, message, mean_mm))
