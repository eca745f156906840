"""The sizes that a model for ranges is checked at, beside its typical ones."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from crosstune.arrays import resized
from crosstune.check.cases import Case, Cases, kind_of
from crosstune.check.empty_runs import points_that_run
from crosstune.check.inputs import sample_inputs
from crosstune.check.reference import Feed, Reference
from crosstune.errors import ModelError
from crosstune.frontend.importer import tensor_sizes
from crosstune.frontend.ranges import Point, Ranges, moved
from crosstune.frontend.source import Source
from crosstune.sizes import is_variable, value_at

_AWKWARD = 5
_SMALL = 0.3  # A share of each range.
_FIRST_VALUES = 64  # Of each size, among which those that leave a tensor empty are looked for.
_MOST_FLOPS, _MOST_AWKWARD_FLOPS = 5e11, 2e10
# In elements. The reference holds a few tensors at a time, but the inputs and outputs of every
# run are kept until the last build has been checked.
_LARGEST_TENSOR, _MOST_KEPT, _MOST_KEPT_AWKWARD = 1 << 27, 1 << 25, 1 << 22
# The relative error of a few numbers is mostly chance, so a small output is run several times.
_LEAST_VALUES, _MOST_RUNS = 32, 8

FeedMaker = Callable[[Source], Iterator[Feed]]  # Yields feeds of a source's shapes, if it has any.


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
        points.append(ranges.usable(moved(small, number, ranges.values[number].index(1))))
    return list(dict.fromkeys(points))


def _empty_points(ranges: Ranges) -> list[Point]:
    """Returns one small point for each set of the model's extents that are 0 together."""
    least = ranges.between([0] * len(ranges.values))
    points = [(0,) * len(least)]
    for number, values in enumerate(ranges.values):
        points += [moved(least, number, n) for n in range(min(len(values), _FIRST_VALUES))]
    by_extents = {ranges.empty_at(x): x for x in map(ranges.broadcasting, reversed(points))}
    return [point for extents, point in by_extents.items() if extents]


def _odd(ranges: Ranges, point: Point) -> Point:
    """Moves each even size on to the next in its range."""
    pairs = zip(ranges.values, point, strict=True)
    return ranges.usable(tuple(min(n + (x[n] % 2 == 0), len(x) - 1) for x, n in pairs))


def cut_to_size(real: Sequence[Feed]) -> FeedMaker:
    """Returns a maker of feeds that cuts or repeats the real ones."""
    usable = [feed for feed in real if all(np.size(x) for x in feed.values())]
    return lambda sized: (
        {x.name: resized(y[x.name], x.shape) for x in sized.inputs} for y in usable
    )


def cases_at_other_sizes(
    source: Source,
    flops: Callable[[Point], int],
    real: FeedMaker,
    seed: int,
    threads: int,
    is_bounded: bool = False,
    must_run: bool = True,
) -> Iterator[tuple[Source, Cases]]:
    """Yields cases at each size to check. Where real inputs fail, generated ones stand in.

    If the error `is_bounded`, a size with a small output gets several. A size at which the
    reference refuses generated inputs too is left out, unless the model `must_run`.
    """
    assert source.ranges
    reference = Reference(source, threads)
    points = dict.fromkeys([*points_to_check(source, flops), *_empty_points(source.ranges)])
    empty = list(filter(source.ranges.empty_at, points))
    for point in [*(x for x in points if x not in empty), *points_that_run(source, empty, seed)]:
        sized, cases = source.at(point), None
        most = min(_MOST_RUNS, int(_MOST_AWKWARD_FLOPS // max(flops(point), 1))) * is_bounded
        with contextlib.suppress(ModelError):
            cases = _enough(sized, real(sized), reference, most)
        try:
            generated = (sample_inputs(sized, each) for each in itertools.count(seed))
            yield sized, Cases(cases or _enough(sized, generated, reference, most), None, 0.0)
        except ModelError as error:
            if must_run:
                raise ModelError(
                    f"{error} That was on {_name(sized)}, so the ranges may be too wide."
                ) from None


def _name(source: Source) -> str:
    return kind_of(x.shape for x in source.inputs)


def _enough(source: Source, feeds: Iterator[Feed], reference: Reference, most: int) -> list[Case]:
    """Runs the first feed, and up to `most` in all while any output has too few values."""
    cases: list[Case] = []
    for feed in feeds:
        cases.append(Case(_name(source), feed, reference(feed)))
        sizes = (getattr(output, "size", 0) for output in cases[0].expected.outputs)
        fewest = min(filter(None, sizes), default=_LEAST_VALUES)
        if len(cases) >= most or len(cases) * fewest >= _LEAST_VALUES:
            break
    return cases
