"""The sizes that a model for ranges is checked at, beside its typical ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from crosstune.arrays import resized
from crosstune.check.cases import Case, Cases
from crosstune.check.inputs import sample_inputs
from crosstune.check.reference import Feed, Reference
from crosstune.errors import ModelError
from crosstune.frontend.ranges import Point, Ranges
from crosstune.frontend.shapes import format_shape
from crosstune.frontend.source import Source

_AWKWARD = 5
_MOST_FLOPS, _MOST_AWKWARD_FLOPS = 5e11, 2e10


def _points(ranges: Ranges, flops: Callable[[Point], int]) -> list[Point]:
    """Both ends of each range, all at once where that is not too slow, and odd sizes between."""
    count = len(ranges.values)
    ends = [
        [0.0] * count,
        *([1.0 if n == own else 0.1 for n in range(count)] for own in range(count)),
    ]
    points = list(map(ranges.between, ends))
    points += [last] if flops(last := ranges.between([1] * count)) <= _MOST_FLOPS else []
    odd = [
        tuple(
            min(n + (own[n] % 2 == 0), len(own) - 1)
            for own, n in zip(ranges.values, x, strict=True)
        )
        for x in ranges.spread(8 * _AWKWARD)
    ]
    quick = [point for point in odd if flops(point) <= _MOST_AWKWARD_FLOPS]
    points += quick[:_AWKWARD] or sorted(odd, key=flops)[:2]
    return list(dict.fromkeys(points))


def cases_at_other_sizes(
    source: Source, flops: Callable[[Point], int], real: Feed | None, seed: int, threads: int
) -> Iterator[tuple[Source, Cases]]:
    """Real inputs are cut or repeated to each size. Where that fails, generated ones stand in."""
    assert source.ranges
    reference = Reference(source, threads)
    for point in _points(source.ranges, flops):
        own, case = source.at(point), None
        name = "inputs of " + ", ".join(dict.fromkeys(format_shape(x.shape) for x in own.inputs))
        if real is not None:
            feed = {x.name: resized(real[x.name], x.shape) for x in own.inputs}
            with contextlib.suppress(ModelError):
                case = Case(name, feed, reference(feed))
        try:
            case = case or Case(name, feed := sample_inputs(own, seed), reference(feed))
        except ModelError as error:
            raise ModelError(
                f"{error} That was on {name}, so the ranges may be too wide."
            ) from None
        yield own, Cases([case], None, 0.0)
