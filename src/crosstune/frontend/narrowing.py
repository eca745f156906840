"""Finds the sizes in a model's ranges that it works at, by importing it until nothing objects.

A shape constraint narrows a range, or ties two sizes together. Two sizes that only meet in a
broadcast are tied at first too. Then each such tie is undone if the rest of the model allows it,
so that either size may be 1 beside the other.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from crosstune.frontend.conversion import NeedsFixedSizes
from crosstune.frontend.refusal import Unsupported
from crosstune.frontend.source import Source
from crosstune.graph.nodes import Graph
from crosstune.sizes import MayBroadcast, may_be_zero

Pair = tuple[str, str]  # Of the names of sizes.
Importer = Callable[[Source], tuple[Graph, set[int]]]  # It also gives its values' extents.


class _Attempt(NamedTuple):
    source: Source
    graph: Graph | None
    obstacle: str | None  # What kept it from being imported.
    ties: list[Pair]  # That were made for a broadcast.
    followed: dict[str, str]  # For each size that is gone, the one that it was tied to.

    def keeps_apart(self, pair: Pair) -> bool:
        first, second = pair
        while first in self.followed or second in self.followed:
            first, second = (self.followed.get(name, name) for name in (first, second))
        return first != second


def narrowed(source: Source, imported: Importer) -> tuple[Source, Graph | None]:
    """Returns the source with the ranges that work, and its graph if those could be imported."""
    if not (ranges := source.ranges):
        return source, None
    values = dict(zip(ranges.names, ranges.values, strict=True))
    best, tried = _attempt(source, imported), set[Pair]()
    while tie := next((x for x in best.ties if x not in tried), None):
        tried.add(tie)
        ways = [pair for pair in (tie, tie[::-1]) if 1 in values[pair[0]]]
        for pairs in [ways] * (len(ways) > 1) + [[pair] for pair in ways]:
            free = replace(ranges, broadcasts=(*ranges.broadcasts, *pairs))
            attempt = _attempt(source.with_ranges(free), imported)
            if attempt.obstacle in (None, best.obstacle) and attempt.keeps_apart(tie):
                best, ranges = attempt, free
                break
    return best.source, best.graph


def _attempt(source: Source, imported: Importer) -> _Attempt:
    ties: list[Pair] = []
    followed: dict[str, str] = {}
    while ranges := source.ranges:
        try:
            graph, extents = imported(source)
        except Unsupported as error:
            constraint = error.constraint if isinstance(error, NeedsFixedSizes) else None
            narrower = constraint and ranges.within(constraint)
            if constraint and constraint.other is not None:
                name, same = ranges.names[constraint.number], ranges.names[constraint.other]
                followed[name] = same
                if isinstance(constraint, MayBroadcast):
                    ties.append((name, same))
            if not narrower:
                source = replace(source, refusal=source.refusal or error.with_traceback(None))
                return _Attempt(source, None, str(error), ties, followed)
            source = source.with_ranges(narrower)
        else:
            may_be_empty = tuple(sorted(filter(may_be_zero, extents), key=repr))
            source = source.with_ranges(replace(ranges, may_be_empty=may_be_empty))
            return _Attempt(source, graph, None, ties, followed)
    return _Attempt(source, None, None, ties, followed)
