"""Axial, coronal and sagittal pictures, in radiological orientation whatever the volume's own axes."""

import io

import numpy as np
from PIL import Image

from cbctkit.geometry import Grid
from cbctkit.geometry.sampling import sample_at
from cbctkit.images import AIR_HU, Volume
from cbctkit.reports.page import Figure, Picture

# World axes that run against the picture's columns and rows, and the patient's side at its left and top.
_PLANES = {"axial": (0, 1, "RA"), "coronal": (0, 2, "RS"), "sagittal": (1, 2, "AS")}
_MOST_PIXELS = 512
_COLORS = {
    "gray": [(0, 0, 0), (255, 255, 255)],
    "heat": [(0, 0, 0), (60, 20, 110), (200, 60, 80), (250, 160, 40), (255, 255, 200)],
    "diverging": [(110, 190, 255), (30, 80, 200), (0, 0, 0), (200, 50, 30), (255, 200, 110)],
}
Window = tuple[float, float]


class Planes:
    """Three planes that span the box round `grid` and cross at `center_mm`, by default its centre."""

    def __init__(self, grid: Grid, center_mm: np.ndarray | None = None) -> None:
        size_mm = np.abs(grid.voxel_to_world[:3, :3]) @ grid.shape
        pixel_mm = max(grid.spacing_mm.min(), size_mm.max() / _MOST_PIXELS)
        self._points = []
        for across, down, _ in _PLANES.values():
            normal = 3 - across - down
            shape, center = np.maximum(np.round(size_mm / pixel_mm), 1), grid.center_mm.copy()
            shape[normal], center[normal] = 1, (center if center_mm is None else center_mm)[normal]
            self._points.append(
                Grid.centered(shape, pixel_mm, center).points().squeeze(normal).transpose(0, 1).flip(0, 1)
            )

    def slices(self, volume: Volume, fill: float | None = None) -> list[np.ndarray]:
        """Values (rows, columns) in each plane; `fill`, by default air, lies outside the volume."""
        fill = (AIR_HU if volume.unit == "HU" else 0.0) if fill is None else fill
        data = volume.data.detach()[None]
        return [sample_at(data, volume.grid, points.to(data), fill=fill)[0].cpu().numpy() for points in self._points]

    def window(self, volume: Volume) -> Window:
        """The range that holds nearly all of the planes' values."""
        low, high = np.percentile(np.concatenate([plane.ravel() for plane in self.slices(volume)]), [2, 99.8])
        return float(low), float(high if high > low else low + 1)

    def figure(
        self, title: str, caption: str, volume: Volume, window: Window, colors: str = "gray", fill: float | None = None
    ) -> Figure:
        """`volume` through `window`, in "gray", "heat" or "diverging" colours."""
        stops = np.array(_COLORS[colors])
        levels = np.linspace(0, 255, len(stops))
        table = np.stack([np.interp(np.arange(256), levels, channel) for channel in stops.T], axis=1).astype(np.uint8)
        return _figure(title, caption, [table[_levels(plane, window)] for plane in self.slices(volume, fill)])

    def overlay(self, title: str, caption: str, green: Volume, magenta: Volume, window: Window) -> Figure:
        """Gray where two volumes agree, and coloured where one is brighter."""
        pairs = zip(self.slices(green), self.slices(magenta), strict=True)
        return _figure(title, caption, [_levels(np.stack([m, g, m], axis=-1), window) for g, m in pairs])


def _levels(values: np.ndarray, window: Window) -> np.ndarray:
    return (np.clip((values - window[0]) / (window[1] - window[0]), 0, 1) * 255 + 0.5).astype(np.uint8)


def _figure(title: str, caption: str, planes: list[np.ndarray]) -> Figure:
    pictures = []
    for (label, (*_, sides)), rgb in zip(_PLANES.items(), planes, strict=True):
        file = io.BytesIO()
        Image.fromarray(rgb).save(file, "png", compress_level=1)
        pictures.append(Picture(label, "image/png", file.getvalue(), rgb.shape[1] / rgb.shape[0], sides))
    return Figure(title, caption, pictures)
