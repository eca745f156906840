"""The sizes that a model for ranges is checked at, beside its typical ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from crosstune.arrays import resized
from crosstune.check.cases import Case, Cases
from crosstune.check.empty_runs import points_that_run
from crosstune.check.inputs import sample_inputs
from crosstune.check.reference import Feed, Reference
from crosstune.errors import ModelError
from crosstune.frontend.importer import tensor_sizes
from crosstune.frontend.ranges import Point, Ranges
from crosstune.frontend.shapes import format_shape
from crosstune.frontend.source import Source
from crosstune.sizes import is_variable, value_at

_AWKWARD = 5
_SMALL = 0.3  # A share of each range.
_FIRST_VALUES = 64  # Of each size, among which those that leave a tensor empty are looked for.
_MOST_FLOPS, _MOST_AWKWARD_FLOPS = 5e11, 2e10
# In elements. The reference holds a few tensors at a time, but the inputs and outputs of every
# run are kept until the last build has been checked.
_LARGEST_TENSOR, _MOST_KEPT, _MOST_KEPT_AWKWARD = 1 << 27, 1 << 25, 1 << 22


def points_to_check(source: Source, flops: Callable[[Point], int]) -> list[Point]:
    """Returns both ends of each range, all tops at once unless that is slow, and odd sizes between.

    A point that would take too much memory is lowered until it does not. The least sizes at which
    no tensor is empty are always among them, and so is each way in which two sizes may broadcast.
    """
    assert source.ranges
    ranges, sizes = source.ranges, tensor_sizes(source)
    tensors = set(filter(is_variable, sizes.values()))
    ends = [*(x.name for x in source.inputs), *source.output_names]
    kept = sum(sizes.get(name, 0) for name in ends)

    def fits(point: Point, most_kept: int = _MOST_KEPT) -> bool:
        largest = max((value_at(size, point) for size in tensors), default=0)
        return largest <= _LARGEST_TENSOR and value_at(kept, point) <= most_kept

    def top_of(number: int, others: float) -> Point:
        return ranges.between([1 if n == number else others for n in range(count)])

    count = len(ranges.values)
    points = [ranges.between([0] * count)]
    for number in range(count):
        top = top_of(number, others=0.1)
        points.append(ranges.lowered(top if fits(top) else top_of(number, others=0), fits))
    if flops(top := ranges.lowered(ranges.between([1] * count), fits)) <= _MOST_FLOPS:
        points.append(top)
    odd = [point for x in ranges.spread(8 * _AWKWARD) if fits(point := _odd(ranges, x))]
    quick = [x for x in odd if flops(x) <= _MOST_AWKWARD_FLOPS and fits(x, _MOST_KEPT_AWKWARD)]
    points += quick[:_AWKWARD] or sorted(odd, key=flops)[:2]
    small = ranges.lowered(ranges.between([_SMALL] * count), fits)
    for name in dict(ranges.broadcasts):
        number = ranges.names.index(name)
        points.append(ranges.usable(_with(small, number, ranges.values[number].index(1))))
    return list(dict.fromkeys(points))


def _with(point: Point, number: int, count: int) -> Point:
    return (*point[:number], count, *point[number + 1 :])


def _empty_points(ranges: Ranges) -> list[Point]:
    """Returns one small point for each set of the model's extents that are 0 together."""
    least = ranges.between([0] * len(ranges.values))
    points = [(0,) * len(least)]
    for number, values in enumerate(ranges.values):
        points += [_with(least, number, n) for n in range(min(len(values), _FIRST_VALUES))]
    by_extents = {ranges.empty_at(x): x for x in map(ranges.broadcasting, reversed(points))}
    return [point for extents, point in by_extents.items() if extents]


def _odd(ranges: Ranges, point: Point) -> Point:
    """Moves each even size on to the next in its range."""
    pairs = zip(ranges.values, point, strict=True)
    return ranges.usable(tuple(min(n + (x[n] % 2 == 0), len(x) - 1) for x, n in pairs))


def cases_at_other_sizes(
    source: Source, flops: Callable[[Point], int], real: Feed | None, seed: int, threads: int
) -> Iterator[tuple[Source, Cases]]:
    """Real inputs are cut or repeated to each size. Where that fails, generated ones stand in."""
    assert source.ranges
    reference = Reference(source, threads)
    points = dict.fromkeys([*points_to_check(source, flops), *_empty_points(source.ranges)])
    empty = list(filter(source.ranges.empty_at, points))
    for point in [*(x for x in points if x not in empty), *points_that_run(source, empty, seed)]:
        own, case = source.at(point), None
        name = "inputs of " + ", ".join(dict.fromkeys(format_shape(x.shape) for x in own.inputs))
        if real is not None and all(real[x.name].size for x in own.inputs):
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
