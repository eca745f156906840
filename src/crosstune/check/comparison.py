"""The tolerance, and what lies outside it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from crosstune.arrays import Array

RELATIVE, OF_SCALE = 1e-3, 1e-4
_DENORMAL = 2e-38  # Below this, our code computes with 0.
_OUTLIER = 100  # Times a small value.
_MOST_SORTED = 1 << 16


def scale_of(values: Array) -> float:
    """The largest magnitude in the bulk of the values, which a mask's -1e9 is no part of."""
    sizes = np.abs(values[np.isfinite(values)])
    if (largest := float(sizes.max(initial=0))) <= 1:
        return largest
    # An odd step does not keep to one column. Distinct values, since most may be one mask's.
    distinct = np.unique(sizes[:: len(sizes) // _MOST_SORTED | 1])
    distinct = distinct[distinct > 0]
    small = float(distinct[len(distinct) // 10]) if len(distinct) else 0.0
    return float(sizes.max(initial=0, where=sizes <= min(max(1.0, _OUTLIER * small), largest)))


def tolerance(expected: Array) -> Array:
    """For each element. Integers and booleans have none."""
    if expected.dtype.kind != "f":
        return np.zeros(())
    size = np.where(np.isfinite(expected), np.abs(expected), 0)
    return np.asarray(RELATIVE * size + OF_SCALE * scale_of(expected) + _DENORMAL)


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
    return np.asarray(distance(actual, expected) > tolerance(expected) + margin)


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


def first_mismatch(
    names: Sequence[str],
    actual: Sequence[Array],
    expected: Sequence[Array],
    by: str = "the reference",
) -> str | None:
    """By the tolerance alone. `verdict` also allows for ties, and for a reference that is wrong."""
    found = (difference(*output, by) for output in zip(names, actual, expected, strict=True))
    return next(filter(None, found), None)
