"""From detector counts to line integrals, and telling the two apart."""

import numpy as np
from scipy import ndimage

from cbctkit.checks import Check
from cbctkit.errors import InputError

_LARGEST_LINE_INTEGRAL = 30.0  # no detector measures a transmission of exp(-30)
_LOWEST_TRANSMISSION = 1e-7
_REMEDY = "Pass --flat (and --dark), or --air with the count of an unblocked pixel, or --air auto."


def line_integrals(counts: np.ndarray, flat: np.ndarray, dark: np.ndarray) -> tuple[np.ndarray, list[Check]]:
    """-log((counts - dark) / (flat - dark)), for counts (views, rows, columns) and fields (rows, columns).

    Dead and stuck pixels, and readings at or below the dark level, are filled from their neighbours.
    """
    gain = (flat - dark).astype(np.float32)
    dead = _dead_pixels(counts, gain, dark)
    if dead.mean() > 0.5:
        raise InputError("Most pixels show no signal above the dark field. Check that flat and dark are not swapped.")
    gain[dead] = 1
    nearest = tuple(ndimage.distance_transform_edt(dead, return_distances=False, return_indices=True)[:, dead])
    result, starved = np.empty(counts.shape, np.float32), 0
    for raw, view in zip(counts, result, strict=True):
        transmission = np.maximum((raw - dark.astype(np.float32)) / gain, 0)
        transmission[dead] = transmission[nearest]
        empty = (transmission == 0) & ~dead
        starved += int(empty.sum())
        view[:] = repaired_log(transmission, dead | empty)
    return result, _count_checks(result, counts, int(dead.sum()), starved)


def repaired_log(transmission: np.ndarray, bad: np.ndarray) -> np.ndarray:
    """-log of one view, in which `bad` pixels take the mean of their four neighbours."""
    if bad.any():
        rows, columns = np.nonzero(bad)
        padded = np.pad(transmission, 1, mode="reflect")
        mean = sum(padded[rows + row, columns + column] for row, column in ((0, 1), (2, 1), (1, 0), (1, 2))) / 4
        transmission[bad] = np.maximum(mean, transmission.min(where=transmission > 0, initial=1) / 2)
    return -np.log(np.maximum(transmission, _LOWEST_TRANSMISSION))


def _dead_pixels(counts: np.ndarray, gain: np.ndarray, dark: np.ndarray) -> np.ndarray:
    """Pixels with next to no gain, and those that read one value throughout, unlike their surroundings."""
    dead = ~(gain > np.maximum(0.1 * ndimage.median_filter(gain, 5), 0))
    if len(counts) > 2:
        level = (counts[0] - dark) / np.where(dead, 1, gain)
        around = ndimage.median_filter(level, 3)
        isolated = ndimage.uniform_filter(np.abs(level - around) > 0.2 * around, 3, output=float) < 0.35
        never_changes = counts.min(axis=0) == counts.max(axis=0)
        changes_nearby = ndimage.uniform_filter(never_changes, 3, output=float) < 0.5
        far_off = (np.abs(level - around) > 0.5 * around) & (isolated | changes_nearby)
        dead |= never_changes & ((level <= 0) | far_off)
    return dead


def _count_checks(integrals: np.ndarray, counts: np.ndarray, dead: int, starved: int) -> list[Check]:
    lowest = float(np.quantile(_sample(integrals), 0.02))
    if lowest > 3 and counts.dtype.kind == "f" and counts.max() < _LARGEST_LINE_INTEGRAL:
        raise InputError("The projections look like line integrals already. Leave out --flat, --dark and --air.")
    share = dead / counts[0].size + starved / counts.size
    message = f"{dead} dead pixels and {starved} readings of zero were filled from their neighbours."
    checks = [Check("bad pixels", share < 0.01, message, share)]
    if lowest < -0.25:
        message = f"Air reads {np.exp(-lowest):.2g} times the flat field or air level. Check its exposure."
        checks.append(Check("air level", False, message, lowest))
    return checks


def air_level(counts: np.ndarray, dark: np.ndarray) -> float:
    """The count of unblocked pixels above `dark`: the median of the brightest population, so noise does not bias it."""
    signal = _sample(counts) - dark
    top = np.quantile(signal, 0.995)
    bright = signal[signal >= 0.8 * top]
    level = np.median(bright)
    for _ in range(5):  # the object's rim only adds darker values, so the brighter half gives the noise
        spread = np.median(bright[bright >= level] - level)
        level = np.median(bright[bright >= level - 3 * spread])
    return float(level)


def check_line_integrals(array: np.ndarray) -> list[Check]:
    """Refuse counts, transmissions and logarithms of the wrong sign."""
    sample = _sample(array)
    low, middle, high = np.quantile(sample, [0.001, 0.5, 0.999])
    rows, columns = (slice(count // 4, count - count // 4) for count in array.shape[1:])
    center, border = sample[:, rows, columns].mean(), (sample[:, [0, -1]].mean() + sample[:, :, [0, -1]].mean()) / 2
    is_large = high > _LARGEST_LINE_INTEGRAL
    if (array.dtype.kind in "iu" and high > 0) or (is_large and middle > 0 and border > 0.9 * center):
        raise InputError(f"The projections look like raw counts (up to {high:.6g}), not line integrals. {_REMEDY}")
    if low >= 0 and 0.9 < high < 1.3 and middle > 0 and border > max(center, 0.5):
        raise InputError("The projections look like transmissions (air near 1), not line integrals. Pass --air 1.")
    if low < 0 and -low > 3 * max(high, 0.01) and center < min(border, 0):
        raise InputError(f"Line integrals must be positive, but these go down to {low:.3g}. Give -log(I / I0), not HU.")
    if is_large:
        message = f"Line integrals reach {high:.4g}, so the result is not per mm. If these are counts: {_REMEDY}"
        return [Check("line integrals", False, message, float(high))]
    return []


def _sample(array: np.ndarray) -> np.ndarray:
    """A few views, with at most about half a million values."""
    views = int(np.clip(500_000 // array[0].size, 2, 16))
    return array[:: -(-len(array) // views)].astype(np.float32)
