"""Line drawings as SVG, which cost no time to make."""

from collections.abc import Mapping
from html import escape

import numpy as np

from cbctkit.geometry import Grid, Trajectory
from cbctkit.reports.page import Figure, Picture

_HEIGHT = 240
_SOURCE, _DETECTOR, _INK = "#c2410c", "#2563eb", "#4b5765"


def orbit_figure(trajectory: Trajectory, grid: Grid) -> Figure:
    """Sources, detector centres and the volume's box, seen along each world axis on one scale."""
    groups = [points - grid.center_mm for points in (trajectory.sources, trajectory.detector_centers, grid.corners_mm)]
    scale = 0.42 * _HEIGHT / np.abs(np.concatenate(groups)).max()
    pictures = []
    for axes, label in (([0, 1], "x and y"), ([0, 2], "x and z"), ([1, 2], "y and z")):
        sources, detectors, corners = (points[:, axes] * -scale + (0.75 * _HEIGHT, _HEIGHT / 2) for points in groups)
        (left, top), (width, height) = corners.min(axis=0), np.ptp(corners, axis=0)
        box = f'<rect x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height:.1f}" fill="#b6c0cc"/>'
        marks = _dots(detectors, _DETECTOR, 2) + _dots(sources, _SOURCE, 3) + _dots(sources[:1], "#000", 7)
        pictures.append(_picture(label, 1.5, box + marks + _text(8, 18, label)))
    caption = f"{len(trajectory)} views. Sources are orange, the first black; detector centres blue; the volume gray."
    return Figure("Orbit", caption, pictures)


def curve_figure(title: str, caption: str, values: Mapping[int, float], x_label: str) -> Figure:
    """Values of at least 0 against a whole number."""
    x, y = np.array(sorted(values.items()), dtype=float).T
    top = 1.1 * y.max() or 1.0
    left, right, bottom = 60, 4.5 * _HEIGHT - 30, _HEIGHT - 36
    points = np.stack([left + x / max(x.max(), 1) * (right - left), bottom - y / top * (bottom - 14)], axis=1)
    drawing = _text((left + right) / 2, _HEIGHT - 4, x_label, "middle")
    for share in np.linspace(0, 1, 5):
        height, tick = bottom - share * (bottom - 14), round(share * x.max())
        drawing += f'<path d="M{left} {height:.1f}H{right}" stroke="#dde3ea"/>'
        drawing += _text(left - 6, height + 4, f"{share * top:.2g}", "end")
        drawing += _text(left + tick / max(x.max(), 1) * (right - left), bottom + 16, str(tick), "middle")
    line = " ".join(f"{column:.1f},{row:.1f}" for column, row in points)
    drawing += f'<polyline points="{line}" fill="none" stroke="{_DETECTOR}"/>' + _dots(points, _DETECTOR, 4)
    return Figure(title, caption, [_picture(x_label, 4.5, drawing)])


def _dots(points: np.ndarray, color: str, diameter: float) -> str:
    path = "".join(f"M{column:.1f} {row:.1f}h0" for column, row in points)
    return f'<path d="{path}" stroke="{color}" stroke-width="{diameter}" stroke-linecap="round"/>'


def _text(column: float, row: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{column:.1f}" y="{row:.1f}" text-anchor="{anchor}" fill="{_INK}">{escape(text)}</text>'


def _picture(label: str, aspect: float, drawing: str) -> Picture:
    frame = f'viewBox="0 0 {aspect * _HEIGHT} {_HEIGHT}" font-family="sans-serif" font-size="12"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" style="background: #f7f9fb" {frame}>{drawing}</svg>'
    return Picture(label, "image/svg+xml", svg.encode(), aspect)
