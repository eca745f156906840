"""Holds the top of a model's ranges to the limit on a tensor's elements."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

from crosstune.dtypes import itemsize
from crosstune.errors import ModelError
from crosstune.frontend.limits import MOST_ELEMENTS
from crosstune.frontend.ranges import Point
from crosstune.frontend.shapes import format_shape
from crosstune.frontend.source import Source
from crosstune.graph.choices import GraphChoices, lower
from crosstune.graph.layered import layered
from crosstune.graph.nodes import Graph
from crosstune.records.types import Device
from crosstune.sizes import Constraint, Undecided, value_at


def check_top_of_ranges(source: Source, graph: Graph | None) -> None:
    """Raises ModelError, which suggests ranges that fit. Without a graph, only the inputs count."""
    if not (ranges := source.ranges):
        return
    top = tuple(len(values) - 1 for values in ranges.values)
    sizes = {math.prod(shape) for shape in ranges.shapes}
    if graph and any(value_at(node.size, top) > MOST_ELEMENTS for node in graph.nodes):
        with contextlib.suppress(ModelError, Constraint, Undecided):  # `import_layered` reports it.
            sizes |= _stored_sizes(graph)

    def largest_at(point: Point) -> int:
        return int(max(value_at(size, point) for size in sizes))

    if largest_at(top) <= MOST_ELEMENTS:
        return
    lowered = replace(ranges, broadcasts=(), may_be_empty=()).lowered(
        top, lambda point: largest_at(point) <= MOST_ELEMENTS
    )
    values = tuple(x[: last + 1] for x, last in zip(ranges.values, lowered, strict=True))
    shapes = zip(source.inputs, ranges.taken, replace(ranges, values=values).taken, strict=True)
    flags = (f"--shape {x.name}={format_shape(new)}" for x, old, new in shapes if new != old)
    raise ModelError(
        f"{source.name}: at the top of the ranges, a tensor has {largest_at(top):,} elements, and "
        f"the limit is {MOST_ELEMENTS:,}. Give narrower ranges, such as {' '.join(flags)}"
    )


def _stored_sizes(graph: Graph) -> set[int]:
    """Of the tensors that kernels write. An attention's scores, for one, are never in memory."""
    network = lower(layered(graph, Device(""), [x.dtype for x in graph.outputs]), GraphChoices())
    return {x.output.buffer.size_bytes // itemsize(x.output.dtype) for x in network.calls}
