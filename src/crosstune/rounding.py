"""Arrays of the narrow types. NumPy has no bfloat16, so an array holds its bits as uint16."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def numpy_type(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def stored(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The array that holds the nearest values of that type."""
    if dtype == "bfloat16":
        return (rounded(values, dtype).view(np.uint32) >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        return values.astype(dtype, copy=False)


def widened(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The values in a stored array, as float32 if they are of a half type."""
    if dtype == "bfloat16":
        return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32) if dtype == "float16" else array


def rounded(values: NDArray[Any], precision: str) -> NDArray[Any]:
    """As float32. A tie goes to the even neighbour, and in tf32 away from zero."""
    values = np.asarray(values, np.float32)
    if precision in ("float32", "float16"):
        return widened(stored(values, precision), precision)
    bits: NDArray[Any] = values.view(np.uint32)
    with np.errstate(over="ignore"):
        if precision == "tf32":
            bits = (bits + 0x1000) & 0xFFFFE000
        else:
            bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return np.where(np.isnan(values), np.float32("nan"), np.asarray(bits).view(np.float32))
