"""The tolerance, and what lies outside it."""

from __future__ import annotations

import numpy as np

from crosstune.arrays import Array

RELATIVE, OF_SCALE = 1e-3, 1e-4
_DENORMAL = 2e-38  # Below this, our code computes with 0.
_OUTLIER_RATIO, _LEAST_OUTLIER = 100, 50.0  # An outlier is that many times a small value, too.
_MOST_SORTED = 1 << 16


def scale_of(values: Array) -> float:
    """The largest magnitude in the bulk of the values, which a mask's -1e9 is no part of."""
    return _scale(finite_sizes(values))


def finite_sizes(values: Array) -> Array:
    """Magnitudes, with 0 for an infinity or a NaN."""
    sizes = np.asarray(np.abs(values))
    return sizes if np.isfinite(sizes.max(initial=0)) else np.where(np.isfinite(sizes), sizes, 0)


def _scale(sizes: Array) -> float:
    if (largest := float(sizes.max(initial=0))) <= _LEAST_OUTLIER:
        return largest
    # An odd step does not keep to one column. Distinct values, since most may be one mask's.
    distinct = np.unique(sizes.ravel()[:: sizes.size // _MOST_SORTED | 1])
    distinct = distinct[distinct > 0]
    small = float(distinct[len(distinct) // 10]) if len(distinct) else 0.0
    limit = max(_LEAST_OUTLIER, _OUTLIER_RATIO * small)
    return largest if largest <= limit else float(sizes.max(initial=0, where=sizes <= limit))


def tolerance(expected: Array) -> Array:
    """For each element. Integers and booleans have none."""
    if expected.dtype.kind != "f":
        return np.zeros(())
    sizes = finite_sizes(expected)
    return np.asarray(RELATIVE * sizes + (OF_SCALE * _scale(sizes) + _DENORMAL))


def distance(a: Array, b: Array) -> Array:
    """0 between equal infinities and between NaNs, and infinite between one and anything else."""
    if "f" not in (a.dtype.kind, b.dtype.kind):  # As floats, large integers may look equal.
        return np.asarray(np.maximum(np.abs(a.astype(float) - b), a != b))
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.asarray(np.abs(a - b))
    if (unknown := np.isnan(gap)).any():
        gap[unknown] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf)[unknown]
    return gap


def outside(actual: Array, expected: Array, margin: Array | float = 0) -> Array:
    """Which elements are wrong. An infinite margin allows anything."""
    allowed = tolerance(expected)
    return np.asarray(
        distance(actual, expected) > (allowed + margin if np.any(margin) else allowed)
    )


def difference(
    name: str, actual: Array, expected: Array, by: str, margin: Array | float = 0
) -> str | None:
    """Describes how an output lies outside the tolerance, widened by `margin`, if it does."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return (
            f"output {name!r} is {actual.dtype} {actual.shape} where that of {by} is "
            f"{expected.dtype} {expected.shape}"
        )
    if not (wrong := outside(actual, expected, margin)).any():
        return None
    at = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
    return (
        f"output {name!r} differs from that of {by} in {wrong.sum()} of {wrong.size} "
        f"elements, first at {list(at)}: {actual[at]} against {expected[at]}"
    )
