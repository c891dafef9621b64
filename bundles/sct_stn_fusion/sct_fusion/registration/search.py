"""Starting poses, from the correlation of the two images at every shift. Their origins play no part."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy.fft import next_fast_len
from scipy.spatial.transform import Rotation

from cbctkit.geometry import Grid
from cbctkit.images import Volume, resample
from sct_fusion.preparation import box_round, occupied
from sct_fusion.registration.level import Level, equalized, finest, high_pass

_PEAKS = 3  # for each shape
_SAME_POSE_MM = 15.0
_BONE_EMPHASIS = 10.0
_ENERGY_FLOOR = 0.3  # of the most at any shift; without it a sliver of overlap could win


def turns() -> list[np.ndarray]:
    """Rotations (3×3) within refining distance of any turn of up to 15° about each axis; none comes first."""
    return list(Rotation.from_rotvec(list(itertools.product((0, -10, 10), repeat=3)), degrees=True).as_matrix())


def stretches() -> list[np.ndarray]:
    """Scalings (3×3) from a half to one and a half along each axis, with rolls; none comes first."""
    rolls = Rotation.from_rotvec([(0, 0, 0), (0, 0, -15), (0, 0, 15)], degrees=True).as_matrix()
    return [np.diag(factors) @ roll for factors in itertools.product((1, 0.6, 0.78, 1.3), repeat=3) for roll in rolls]


def search(level: Level, shapes: Sequence[np.ndarray], *, count: int, rough: bool = False) -> list[np.ndarray]:
    """Up to `count` different 4×4 maps from CBCT points to CT points, each a shift after one of `shapes` (3×3).

    If even the best shape may be `rough`, broader features are matched.
    """
    lattice = Grid.centered(1, float(level.grid.spacing_mm.max()))
    scene_grid = box_round(
        lattice, occupied(level.ct.grid, level.ct.data >= level.ct.data.max().clamp(max=-800)).corners_mm, 1
    )
    detail = _structure(level.ct.data, torch.ones_like(level.ct.data, dtype=torch.bool), rough)
    scene = _on(scene_grid, detail, level.ct.grid)
    importance = _on(scene_grid, 1 + _BONE_EMPHASIS * level.bone, level.ct.grid)
    template = _structure(level.cbct.data, level.field, rough)
    placed = [level.grid.moved(from_matvec(shape, -shape @ level.grid.center_mm)) for shape in shapes]
    reach = np.ceil(np.abs(placed[0].corners_mm).max(axis=0) / lattice.spacing_mm).astype(int)
    size = [next_fast_len(int(voxels), real=True) for voxels in scene_grid.shape + reach]

    def correlate(spectrum: torch.Tensor, image: torch.Tensor, grid: Grid) -> torch.Tensor:
        """At [i, j, k], the sum of the products when the image's centre lies on that voxel of the scene."""
        box = box_round(lattice, grid.corners_mm)
        first = np.round(box.corners_mm[0] / lattice.spacing_mm).astype(int)
        sums = torch.fft.irfftn(spectrum * torch.fft.rfftn(_on(box, image, grid), size).conj(), size)
        return sums.roll((-first).tolist(), (0, 1, 2))

    def energy(in_scene: torch.Tensor, in_template: torch.Tensor) -> torch.Tensor:
        sums = correlate(torch.fft.rfftn(in_scene, size), in_template, placed[0]).clamp(min=0)
        return sums + _ENERGY_FLOOR * sums.max() + 1e-6

    norm = (energy(importance * scene**2, level.field.float()) * energy(importance, template**2)).rsqrt()
    spectrum, found = torch.fft.rfftn(importance * scene, size), []
    for shape, grid in zip(shapes, placed, strict=True):
        scores = correlate(spectrum, template, grid) * norm / abs(np.linalg.det(shape)) ** 0.5
        for score, voxel in _peaks(scores):
            voxel = (voxel + reach // 2) % size - reach // 2  # the room beyond the scene serves both of its ends
            center_mm = scene_grid.voxel_to_world[:3] @ np.append(voxel, 1)
            found.append((score, from_matvec(shape, center_mm - shape @ level.grid.center_mm)))
    return distinct([pose for _, pose in sorted(found, key=lambda entry: -entry[0])], level.grid, count, _SAME_POSE_MM)


def distinct(poses: list[np.ndarray], grid: Grid, count: int, tolerance_mm: float) -> list[np.ndarray]:
    """The first `count` of `poses` that differ from all earlier ones by `tolerance_mm`, over the middle of `grid`."""
    probes = np.c_[(grid.corners_mm + grid.center_mm) / 2, np.ones(8)].T
    kept: list[np.ndarray] = []
    for pose in poses:
        if all(np.linalg.norm((pose - other) @ probes, axis=0).mean() > tolerance_mm for other in kept):
            kept.append(pose)
        if len(kept) == count:
            break
    return kept


def _structure(image: torch.Tensor, mask: torch.Tensor, rough: bool) -> torch.Tensor:
    """The finest detail is safer: in broader features, a bright rim looks like a chest wall."""
    return equalized((high_pass if rough else finest)(image, mask))


def _on(target: Grid, data: torch.Tensor, grid: Grid) -> torch.Tensor:
    return resample(Volume(data, grid), target, fill=0, antialias=False).data


def _peaks(scores: torch.Tensor) -> list[tuple[float, np.ndarray]]:
    """The highest values that are over two voxels apart, with their indices."""
    values, flat = scores.flatten().topk(min(60, scores.numel()))
    voxels = np.stack(np.unravel_index(flat.cpu().numpy(), scores.shape), axis=1)
    peaks: list[tuple[float, np.ndarray]] = []
    for value, voxel in zip(values.tolist(), voxels, strict=True):
        if len(peaks) < _PEAKS and all(np.abs(voxel - other).max() > 2 for _, other in peaks):
            peaks.append((value, voxel))
    return peaks
