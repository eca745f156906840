"""Rounds weights into blocks that share a scale, so that the layer's outputs change least."""

from __future__ import annotations

import numpy as np

from crosstune.arrays import Array
from crosstune.kernel.blocks import Blocks, Format
from crosstune.rounding import rounded

_BALANCE = 0.2  # The power of an input's mean square that moves over to its weights.
_WIDEST_RATIO = 1e4  # Between an input's mean square and the typical one, as far as it counts.
_REACHES = 7.0, 7.4, 7.8, 8.2, 8.6, 9.0  # In steps, for a block's largest weight.


def balance(power: Array) -> Array:
    """A factor for each input's weights.

    A few inputs are far larger than the rest. Larger weights for those are rounded more finely,
    and the inputs that are divided to match leave more steps for their neighbours.
    """
    typical = max(float(np.median(power)), 1e-30)
    ratios = np.clip(power / typical, 1 / _WIDEST_RATIO, _WIDEST_RATIO)
    return np.asarray(ratios**_BALANCE, np.float32)


def quantised(values: Array, form: Format, power: Array) -> Blocks:
    """`values` has a row for each column, and `power` each input's mean square."""
    columns, depth = values.shape
    # With a block's members along the first axis, sums over them run on whole vectors.
    x = np.ascontiguousarray(values.reshape(columns, -1, form.block).transpose(2, 0, 1))
    low, high = x.min(0), x.max(0)
    peaks = np.where(high > -low, high, low)
    if form.bits == 8:
        scales = peaks / np.float32(0.5 - form.middle)
    else:
        weights = (power / max(power.max(), 1e-30) + 1e-8).reshape(-1, form.block).T[:, None]
        scales = _best_scales(x, peaks, np.ascontiguousarray(weights, np.float32), form)
    scales = rounded(scales, form.scales)
    numbers = (_steps(x, scales, form) + form.middle).astype(np.uint8)
    return Blocks(numbers.transpose(1, 2, 0).reshape(columns, depth), scales)


def _steps(x: Array, scales: Array, form: Format) -> Array:
    steps = x * np.divide(1, scales, np.zeros_like(scales), where=np.abs(scales) > 1e-30)
    return np.asarray(np.clip(np.rint(steps, steps), -form.middle, form.middle - 1, out=steps))


def _best_scales(x: Array, peaks: Array, weights: Array, form: Format) -> Array:
    """It tries several roundings, and fits a scale to each by weighted least squares.

    A scale's sign puts the largest weight on the side that has one more step.
    """
    best, gains, weighted = np.zeros_like(peaks), np.zeros_like(peaks), x * weights
    for reach in _REACHES:
        steps = _steps(x, peaks / np.float32(-reach), form)
        along = np.einsum("ijk,ijk->jk", steps, weighted)
        steps *= steps
        scales = along / np.maximum(np.einsum("ijk,ijk->jk", steps, weights), 1e-30)
        best = np.where((gain := scales * along) > gains, scales, best)
        gains = np.maximum(gains, gain)
    return best
