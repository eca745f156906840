"""The plain comparison, for benchmarks, whose outputs have to be within the tolerance itself."""

from collections.abc import Sequence

from crosstune.arrays import Array
from crosstune.check.comparison import difference


def first_mismatch(
    names: Sequence[str],
    actual: Sequence[Array],
    expected: Sequence[Array],
    by: str = "the reference",
) -> str | None:
    found = (difference(*output, by) for output in zip(names, actual, expected, strict=True))
    return next(filter(None, found), None)
