"""Filtered back-projection (Feldkamp, Davis and Kress)."""

from collections.abc import Callable

import numpy as np
import torch

from cbctkit.checks import Check
from cbctkit.errors import require_choice
from cbctkit.geometry import Gantry, Grid, Trajectory
from cbctkit.images import Scan, Volume
from cbctkit.progress import track
from cbctkit.projection import Projector
from cbctkit.solvers.field import edge_levels, share_between_rows, upright
from cbctkit.solvers.redundancy import Arc, is_offset, ray_shares

WINDOWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "ramp": torch.ones_like,
    "shepp-logan": torch.sinc,
    "hann": lambda frequency: torch.cos(torch.pi * frequency) ** 2,
}
_BATCH_PIXELS = 2**26  # filtered, then back-projected in one call
_CPU_FILTER_PIXELS = 2**18  # stays in the cache
_MOST_DEVIATION_DEG = 2.0


def fdk(scan: Scan, grid: Grid, *, window: str = "ramp") -> Volume:
    """Attenuation per mm, with weights for short scans, offset detectors and uneven angles.

    Rows that the detector cuts off are continued as a cylinder would be. See `fdk_check` for its limits.
    """
    require_choice("filter window", window, WINDOWS)
    scan = upright(scan)
    gantry = Gantry(scan.trajectory)
    arc = Arc.of(gantry.angles_rad)
    row_filter = _RowFilter(scan, gantry, arc, window)
    volume = scan.data.new_zeros(grid.shape)
    batch = max(_BATCH_PIXELS // int(np.prod(row_filter.trajectory.detector_shape)), 1)
    for first in track(range(0, len(scan), batch), "FDK"):
        views = slice(first, first + batch)
        volume += Projector(grid, row_filter.trajectory[views]).backproject(row_filter(views))
    result = Volume(volume, grid, "1/mm")
    if _deviation_deg(gantry) > _MOST_DEVIATION_DEG:  # as on a helix, each voxel has only part of the views
        volume /= share_between_rows(scan.trajectory, arc.widths / arc.length, result).clamp_(min=0.3)
    return result


def fdk_check(trajectory: Trajectory) -> Check:
    """Whether the orbit is close enough to a circle, and long enough, for FDK."""
    gantry = Gantry(trajectory.transposed() if Gantry(trajectory).is_transposed else trajectory)
    arc, edges, deviation = Arc.of(gantry.angles_rad), gantry.fan_edges_rad, _deviation_deg(gantry)
    needed = 2 * np.pi if is_offset(edges) else np.pi + np.ptp(edges)
    if deviation > _MOST_DEVIATION_DEG:
        fault = f"The orbit or the detector leaves a circle's plane by up to {deviation:.0f}°"
    elif arc.length < needed - np.radians(2):
        fault = f"The arc spans {np.degrees(arc.length):.0f}° of the {np.degrees(needed):.0f}° needed"
    else:
        return Check("Orbit suits FDK", True, "The orbit is a circle, and long enough.", deviation)
    return Check("Orbit suits FDK", False, f"{fault}, so FDK is only approximate. Use learned or tv.", deviation)


class _RowFilter:
    """Weights and ramp-filters views. `trajectory` is the detector that holds the result."""

    def __init__(self, scan: Scan, gantry: Gantry, arc: Arc, window: str) -> None:
        self.data, trajectory, columns = scan.data, scan.trajectory, scan.data.shape[2]
        edges = gantry.fan_edges_rad
        # A half-fan's filtered rows reach past its narrow side, as far as its wide side does.
        mirrored = round(columns * abs(edges.sum()) / np.ptp(edges)) if is_offset(edges) else 0
        added = (mirrored, 0) if abs(edges[0]) < abs(edges[1]) else (0, mirrored)
        self.trajectory = trajectory.padded(columns=added)
        self.radius = (columns + mirrored) / 2
        self.peak = float(self.data[:, ::4, ::4].max().clamp(min=1e-12))
        reach = round(self.radius * 0.8) if edge_levels(scan)[0] > 0.05 else 0
        self.margins = (added[0] or reach, added[1] or reach)
        self.kept = slice(self.margins[0] - added[0], self.margins[0] + columns + added[1])

        wide = trajectory.padded(columns=self.margins)
        fan = gantry.fan_angles_rad(np.arange(-self.margins[0], columns + self.margins[1]))
        pitch_mm = np.linalg.norm(trajectory.column_steps, axis=1)
        per_view = arc.widths * gantry.radii_mm / (trajectory.source_detector_mm * pitch_mm)
        self.weights = torch.tensor(per_view[:, None] * ray_shares(arc, gantry.angles_rad, fan, edges)).to(self.data)
        rays = wide.pixel_to_ray
        self.along_aim = torch.tensor((gantry.aims[:, None] @ rays)[:, 0]).to(self.data)
        self.ray_products = torch.tensor(np.swapaxes(rays, 1, 2) @ rays).to(self.data)
        self.length = -(-(wide.detector_shape[1] + columns + mirrored) // 64) * 64
        self.response = ramp_spectrum(self.length, window).to(self.data)

    def __call__(self, views: slice) -> torch.Tensor:
        first, last, _ = views.indices(len(self.data))
        filtered = self.data.new_empty((last - first, *self.trajectory.detector_shape))
        step = len(filtered) if filtered.is_cuda else max(_CPU_FILTER_PIXELS // filtered[0].numel(), 1)
        for start in range(first, last, step):
            part = slice(start, min(start + step, last))
            rows = self._continued(self.data[part]) * self._weights(part)
            rows = torch.fft.irfft(torch.fft.rfft(rows, self.length).mul_(self.response), self.length)
            filtered[start - first : part.stop - first] = rows[..., self.kept]
        return filtered

    def _weights(self, views: slice) -> torch.Tensor:
        """The column weights times the cosine of each ray to the aim."""
        row = torch.arange(self.data.shape[1]).to(self.data)[:, None]
        column = torch.arange(self.weights.shape[1]).to(self.data)
        aim, gram = self.along_aim[views, :, None, None], self.ray_products[views, :, :, None, None]
        in_column = (gram[:, 0, 0] * column + 2 * gram[:, 0, 2]) * column + gram[:, 2, 2]
        in_row = (gram[:, 1, 1] * row + 2 * gram[:, 1, 2]) * row
        cosines = (in_column + in_row).addcmul_(2 * gram[:, 0, 1] * column, row).rsqrt_()
        weights = self.weights[views, None]
        return cosines.mul_(torch.addcmul((aim[:, 0] * column + aim[:, 2]) * weights, aim[:, 1] * weights, row))

    def _continued(self, rows: torch.Tensor) -> torch.Tensor:
        """Rows with margins: the shadow of the centred cylinder that has each row's peak and its edge value."""
        if not any(self.margins):
            return rows
        peaks = rows.amax(dim=2, keepdim=True).clamp(min=0.3 * self.peak)
        tails = []
        for edge, margin in zip((rows[..., :2], rows[..., -2:]), self.margins, strict=True):
            value = edge.mean(dim=2, keepdim=True).clamp(min=0)
            reach = self.radius * ((1 - (value / peaks) ** 2).clamp(min=1e-3).rsqrt() - 1)
            reach = reach.clamp(min=1e-3, max=max(margin, 1))
            distance = torch.arange(1, margin + 1).to(rows)
            outer = (self.radius + reach) ** 2
            share = (outer - (self.radius + distance) ** 2) / (reach * (2 * self.radius + reach))
            tails.append(value * share.clamp_(0, 1).sqrt_())
        return torch.cat([tails[0].flip(2), rows, tails[1]], dim=2)


def ramp_spectrum(length: int, window: str) -> torch.Tensor:
    """The spectrum of the band-limited ramp kernel, which unlike |f| has the right mean."""
    distance = torch.fft.fftfreq(length, 1 / length, dtype=torch.float64).round().abs()
    kernel = -(distance % 2) / (torch.pi * distance.clamp(min=1)) ** 2
    kernel[0] = 0.25
    return torch.fft.rfft(kernel).real * WINDOWS[window](torch.fft.rfftfreq(length))


def _deviation_deg(gantry: Gantry) -> float:
    """The most that the source rises out of the central plane, or that detector rows tilt out of it."""
    trajectory = gantry.trajectory
    heights = trajectory.sources @ gantry.axis
    rise = np.arctan2(np.abs(heights - np.median(heights)), gantry.radii_mm)
    directions = np.concatenate([trajectory.column_steps, trajectory.normals])
    tilt = np.arcsin((np.abs(directions @ gantry.axis) / np.linalg.norm(directions, axis=1)).clip(max=1))
    return float(np.degrees(max(rise.max(), tilt.max())))
