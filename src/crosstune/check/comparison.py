"""Compares a model's outputs with the reference's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from crosstune.check.reference import RUNTIME
from crosstune.kernel.types import Array

_RELATIVE = 1e-3


_OF_LARGEST = 1e-4


def first_mismatch(
    names: Sequence[str], actual: Sequence[Array], expected: Sequence[Array], by: str = RUNTIME
) -> str | None:
    """Describes the first output that is out of tolerance. Integers and booleans must be equal."""
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
            return (
                f"output {name!r} is {ours.dtype} {ours.shape} where that of {by} is "
                f"{theirs.dtype} {theirs.shape}"
            )
        wrong = ours != theirs
        if theirs.dtype.kind == "f":
            size = np.where(np.isfinite(theirs), np.abs(theirs), 0)
            with np.errstate(invalid="ignore", over="ignore"):
                allowed = _RELATIVE * size + _OF_LARGEST * size.max(initial=0)
                close = np.abs(ours - theirs) <= allowed
            wrong &= ~close & ~(np.isnan(ours) & np.isnan(theirs))
        if wrong.any():
            at = tuple(int(i) for i in np.argwhere(wrong)[0])
            return (
                f"output {name!r} differs from that of {by} in {wrong.sum()} of {wrong.size} "
                f"elements, first at {list(at)}: {ours[at]} against {theirs[at]}"
            )
    return None
