"""Starting poses, from the correlation of the two images at every shift. Their origins play no part."""

import itertools

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.spatial.transform import Rotation

from cbctkit.geometry import Alignment, Grid
from cbctkit.images import Volume, resample
from sct_fusion.registration.level import Level, equalized, high_pass

_PEAKS_PER_SHAPE = 3
_SAME_POSE_MM = 15.0


def search(level: Level, *, affine: bool, count: int) -> list[np.ndarray]:
    """Up to `count` different 4×4 maps from CBCT points to CT points, the most promising first."""
    template = level.cbct.with_data(equalized(high_pass(level.cbct.data, level.field)))
    ct = level.ct.with_data(equalized(high_pass(level.ct.data, torch.ones_like(level.ct.data, dtype=torch.bool))))
    spacing_mm = float(level.grid.spacing_mm.max())
    room_mm = np.ptp(ct.grid.corners_mm, axis=0) + np.ptp(level.grid.corners_mm, axis=0)
    canvas = Grid.centered([next_fast_len(int(count)) for count in room_mm / spacing_mm + 2], spacing_mm)
    scene = resample(ct, canvas, Alignment(_translation(ct.grid.center_mm)), fill=0, antialias=False).data
    spectra = torch.fft.rfftn(torch.stack([scene, scene.square()]), dim=(1, 2, 3))
    field = Volume(level.field, level.grid)

    found = []
    for linear in _shapes(affine):
        to_canvas = linear @ _translation(-level.grid.center_mm)
        placed = torch.stack([_placed(image, to_canvas, canvas) for image in (template, field)])
        products = spectra * torch.fft.rfftn(placed, dim=(1, 2, 3)).conj()
        overlap, energy = torch.fft.irfftn(products, s=canvas.shape, dim=(1, 2, 3))
        scores = overlap / (placed[0].norm() * (energy + 0.1 * energy.max()).sqrt() + 1e-6)
        for score, shift in _peaks(scores):
            found.append((score, _translation(ct.grid.center_mm + shift * spacing_mm) @ to_canvas))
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


def _shapes(affine: bool) -> list[np.ndarray]:
    """The rotations, and for `affine` the stretches, under which shifts are tried."""
    turns_deg = 12.0 * np.concatenate([np.zeros((1, 3)), np.eye(3), -np.eye(3)])
    linear = list(Rotation.from_rotvec(turns_deg, degrees=True).as_matrix())
    if affine:
        stretches = [np.diag(factors) for factors in itertools.product((0.6, 0.8, 1.0, 1.3), repeat=3)]
        rolls = Rotation.from_rotvec([(0, 0, -15), (0, 0, 0), (0, 0, 15)], degrees=True).as_matrix()
        linear += [roll @ stretch for stretch in stretches for roll in rolls]
    return [np.block([[matrix, np.zeros((3, 1))], [np.eye(4)[3]]]) for matrix in linear]


def _placed(image: Volume, to_canvas: np.ndarray, canvas: Grid) -> torch.Tensor:
    moved = Volume(image.data, image.grid.moved(to_canvas))
    return resample(moved, canvas, fill=0, antialias=False).data


def _peaks(scores: torch.Tensor) -> list[tuple[float, np.ndarray]]:
    """The highest local maxima of a circular correlation, with their shifts in voxels."""
    highest = scores
    for axis in range(3):
        highest = torch.maximum(highest, torch.maximum(highest.roll(1, axis), highest.roll(-1, axis)))
    values, flat = (scores * (scores == highest)).flatten().topk(_PEAKS_PER_SHAPE)
    shape = np.array(scores.shape)
    shifts = (np.stack(np.unravel_index(flat.cpu().numpy(), scores.shape), axis=1) + shape // 2) % shape - shape // 2
    return list(zip(values.tolist(), shifts, strict=True))


def _translation(shift_mm: np.ndarray) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, 3] = shift_mm
    return matrix
