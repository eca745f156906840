"""Operators that combine the values along some axes: reductions, scans and selections."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.movement import take_along
from crosstune.frontend.operators.tensor import Tensor, apply, counting, made, unless, where
from crosstune.frontend.refusal import Refusal
from crosstune.graph import ops
from crosstune.graph.nodes import Node
from crosstune.sizes import at_least, is_fixed, largest, span

Reduction = Callable[[Tensor, Sequence[int]], Tensor]  # It keeps the axes.

_LONGEST_EXACT = 1 << 52


def _plain(op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.dtype == "bool":
        return x.cast("int32").reduce(op, axes).cast("bool")
    return x.reduce(op, axes)


def _in_floats(reduction: Reduction, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Integers go through float64, since a sum on the way may be too large for their own type."""
    return reduction(x if x.is_float else x.cast("float64"), axes).cast(x.dtype)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """That of integers is exact, and rounded towards zero."""
    count = math.prod(x.shape[axis] for axis in axes)
    if x.is_float or count < 2:
        return x.reduce("mean", axes)
    if np.dtype(x.dtype).itemsize < 8:
        return x.cast("int64").reduce("mean", axes).cast(x.dtype)
    quotients = x / count  # Neither their sum nor that of the remainders can overflow.
    rest = (x - quotients * count).reduce("sum", axes)
    mean, rest = quotients.reduce("sum", axes) + rest / count, rest - rest / count * count
    return where((mean > 0) & (rest < 0), mean - 1, where((mean < 0) & (rest > 0), mean + 1, mean))


def _length(x: Tensor, axes: Sequence[int]) -> Tensor:
    """That of integers is exact, and rounded down."""
    if x.is_float:
        return apply("sqrt", (x * x).reduce("sum", axes))
    rough, wide = _length(x.cast("float64"), axes), x.cast("int64")
    limit = min(np.iinfo(x.dtype).max + 1, _LONGEST_EXACT)
    root = unless(rough >= limit, "the length of a vector of integers is too large", rough).cast(
        "int64"
    )
    # The squares may wrap around, but what the root's square lacks is small. One Newton step ends
    # on the root or just above it.
    total = (wide * wide).reduce("sum", axes)
    root = root + (total - root * root) / apply("maximum", root * 2, 1)
    return where(total - root * root < 0, root - 1, root).cast(x.dtype)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    largest = x.reduce("max", axes)
    shift = where(apply("abs", largest) < math.inf, largest, 0)
    return apply("log", apply("exp", x - shift).reduce("sum", axes)) + shift


def _global_lp_pool(c: Call) -> Tensor:
    p = c.attr("p", 2)
    total = apply("power", apply("abs", c[0]), p).reduce("sum", range(2, c[0].rank))
    return apply("power", total, 1 / p)


REDUCTIONS: dict[str, Reduction] = {
    **{op.title(): partial(_plain, op) for op in ("sum", "prod", "max", "min")},
    "Mean": _mean,
    "L1": lambda x, axes: apply("abs", x).reduce("sum", axes),
    "L2": _length,
    "LogSum": partial(_in_floats, lambda x, axes: apply("log", x.reduce("sum", axes))),
    "LogSumExp": partial(_in_floats, _log_sum_exp),
    "SumSquare": lambda x, axes: (x * x).reduce("sum", axes),
}


def _without(x: Tensor, axes: Sequence[int], c: Call) -> Tensor:
    kept = (extent for axis, extent in enumerate(x.shape) if axis not in axes)
    return x if c.attr("keepdims", 1) else x.reshape(*kept)


def _reduce(reduction: Reduction, c: Call) -> Tensor:
    every = () if c.attr("noop_with_empty_axes") else range(c[0].rank)
    axes = sorted({c.axis(axis) for axis in np.ravel(c.setting("axes", 1) or every).tolist()})
    return _without(reduction(c[0], axes), axes, c)


def position_of(op: str, x: Tensor, axis: int, last: bool) -> Tensor:
    """Of the first or last maximum or minimum, where a NaN counts as one."""
    found = x.equals(x.reduce(op, [axis])) | x.equals(x).equals(False)
    extent = x.shape[axis]
    places = counting(extent, axis, x.rank, "int32")
    return where(found, places, 0 if last else extent - 1).reduce("max" if last else "min", [axis])


def _arg(op: str, c: Call) -> Tensor:
    axis = c.axis(c.attr("axis", 0))
    position = position_of(op, c[0], axis, c.attr("select_last_index", 0))
    return _without(position.cast("int64"), [axis], c)


def _top_k(c: Call) -> list[Tensor]:
    axis, k = c.axis(c.attr("axis", -1)), c.number("k", 1)
    x = c[0].move(axis, -1)
    *rest, extent = x.shape
    if not (at_least(k, 0) and at_least(extent, k)):
        raise Refusal(f"it takes {k} of {extent} values")
    keys = where(x.equals(x), x, math.inf) if x.is_float else x

    def positions() -> Node:
        rows, attrs = keys.reshape(-1, extent), {"largest": int(bool(c.attr("largest", 1)))}
        found = Node("top_k", (rows.node,), (rows.shape[0], int(k)), "int64", attrs)
        return ops.reshape(found, (*rest, k))

    indices = made((*rest, k), "int64", positions)
    return [take_along(x, indices, x.rank - 1).move(-1, axis), indices.move(-1, axis)]


def _log_cum_sum_exp(c: Call) -> Tensor:
    def combined(a: Tensor, b: Tensor) -> Tensor:
        gap = where(a.equals(b), 0, apply("abs", a - b))  # Equal infinities have no difference.
        return apply("maximum", a, b) + apply("log1p", apply("exp", -gap))

    return _scan(combined, -math.inf, c)


def _scan(op: Callable[[Tensor, Tensor], Tensor], neutral: float, c: Call) -> Tensor:
    """By doubling strides, so that every step is elementwise."""
    x, axis = c[0], c.axis(c.number("axis", 1, 0))
    extent = x.shape[axis]

    def shifted(by: int) -> Tensor:
        if not is_fixed([extent]):  # It may be shorter than the shift.
            before, after = (0, by) if c.attr("reverse") else (by, 0)
            return x.pad(axis, before, after, neutral).slice(axis, span(after, after + extent))
        if c.attr("reverse"):
            return x.slice(axis, range(by, extent)).pad(axis, 0, by, neutral)
        return x.slice(axis, range(extent - by)).pad(axis, by, 0, neutral)

    x = shifted(1) if c.attr("exclusive") else x
    for power in range((largest(extent) - 1).bit_length()):
        x = op(x, shifted(1 << power))
    return x


CONVERTERS: dict[str, Converter] = {
    **{f"Reduce{name}": partial(_reduce, reduction) for name, reduction in REDUCTIONS.items()},
    "ArgMax": partial(_arg, "max"),
    "ArgMin": partial(_arg, "min"),
    "CumProd": partial(_scan, Tensor.__mul__, 1),
    "CumSum": partial(_scan, Tensor.__add__, 0),
    "GlobalAveragePool": lambda c: _mean(c[0], range(2, c[0].rank)),
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": lambda c: c[0].reduce("max", range(2, c[0].rank)),
    "LogCumSumExp": _log_cum_sum_exp,
    "TopK": _top_k,
}
