"""How much each ray counts in FDK: uneven angles, short scans and offset detectors in one rule."""

from dataclasses import dataclass

import numpy as np

_TURN = 2 * np.pi
_ARC_TAPER_RAD = np.radians(40)
_CENTRED_RATIO = 0.9  # a fan whose narrow side is this share of its wide side counts as centred


@dataclass(frozen=True)
class Arc:
    """The angle that each view stands for, and the arc that they span together, in radians."""

    widths: np.ndarray
    start: float
    length: float

    @classmethod
    def of(cls, angles_rad: np.ndarray) -> "Arc":
        """Views at the same angle share it. A gap far wider than all others is the open side of a short scan."""
        distinct, which, repeats = np.unique(angles_rad.round(5), return_inverse=True, return_counts=True)
        gaps = np.diff(distinct, append=distinct[0] + _TURN)
        widest, length = gaps.argmax(), _TURN
        others = np.delete(gaps, widest)
        if len(others) and gaps[widest] > max(2.5 * np.quantile(others, 0.9), np.radians(10)):
            length -= gaps[widest] - others.mean()
            gaps[widest] = others.mean()
        widths = (gaps + np.roll(gaps, 1)) / 2 / repeats
        return cls(widths[which], distinct[(widest + 1) % len(gaps)] - gaps[widest] / 2, length)

    @property
    def is_full(self) -> bool:
        return self.length == _TURN

    def window(self, angles_rad: np.ndarray) -> np.ndarray:
        """1 inside the arc, falling smoothly to 0 at its ends."""
        if self.is_full:
            return np.ones_like(angles_rad)
        along = (angles_rad - self.start) % _TURN
        return _rise(along / _ARC_TAPER_RAD) * _rise((self.length - along) / _ARC_TAPER_RAD)


def is_offset(edges_rad: np.ndarray) -> bool:
    """Whether a fan between these two angles is lopsided enough to need half-fan weights."""
    return bool(min(-edges_rad.min(), edges_rad.max()) < _CENTRED_RATIO * np.abs(edges_rad).max())


def ray_shares(arc: Arc, angles_rad: np.ndarray, fan_rad: np.ndarray, edges_rad: np.ndarray) -> np.ndarray:
    """Each ray's share (views, columns) of its line, which the opposite ray may measure too (after Noo et al.).

    `edges_rad` are the fan angles of the real detector's two edges.
    """
    angles = np.broadcast_to(angles_rad[:, None], fan_rad.shape)
    own, opposite = arc.window(angles), arc.window(angles + np.pi + 2 * fan_rad)
    if is_offset(edges_rad):
        narrow, wide = sorted((-edges_rad.min(), edges_rad.max()))
        outward = fan_rad * np.sign(edges_rad.sum())
        taper = max(2 * min(narrow, wide - narrow), 1e-6)
        own, opposite = own * _rise((narrow + outward) / taper), opposite * _rise((narrow - outward) / taper)
    return own / np.maximum(own + opposite, 1e-30)


def _rise(fraction: np.ndarray) -> np.ndarray:
    return np.sin(np.pi / 2 * fraction.clip(0, 1)) ** 2
