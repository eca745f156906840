"""Arithmetic for choosing a part of a data set."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def apportion(sizes: Sequence[int], count: int) -> NDArray[np.intp]:
    """`count` in proportion to `sizes`, by largest remainder."""
    shares, remainders = np.divmod(np.array(sizes) * count, sum(sizes))
    shares[np.argsort(-remainders, kind="stable")[: count - shares.sum()]] += 1
    return np.asarray(shares)


def ranks(values: NDArray[np.floating]) -> NDArray[np.float64]:
    """Each value's rank, scaled so that the largest has 1."""
    return np.asarray((1 + np.argsort(np.argsort(values, kind="stable"))) / len(values))
