"""Sequences whose lengths and positions are constants. They are lists while a model is imported."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from crosstune.frontend.limits import check_nodes
from crosstune.frontend.operators.call import Call
from crosstune.frontend.operators.tensor import Tensor, concat, constant, stack
from crosstune.frontend.refusal import Refusal
from crosstune.sizes import equal, span

Tensors = list[Tensor]


def _position(c: Call, number: int, count: int, default: int, ends: int = 0) -> int:
    """`ends` is 1 where the place after the last is one too."""
    at = int(c.number("", number, default))
    if not -count <= at < count + ends:
        raise Refusal(f"it names position {at} of a sequence of {count}")
    return at + count * (at < 0)


def _insert(items: Tensors, c: Call) -> Tensors:
    at = _position(c, 2, len(items), len(items), ends=1)
    return [*items[:at], c[1], *items[at:]]


def _erase(items: Tensors, c: Call) -> Tensors:
    at = _position(c, 1, len(items), -1)
    return items[:at] + items[at + 1 :]


def _split(_: Tensors, c: Call) -> Tensors:
    x, axis = c[0], c.axis(c.attr("axis", 0))
    extent, lengths = x.shape[axis], c.setting("", 1, 1)
    if not isinstance(lengths, list):
        whole, rest = divmod(int(extent), lengths)
        check_nodes(whole)
        lengths = [lengths] * whole + [rest] * (rest > 0)
    if not equal(sum(lengths), extent):
        raise Refusal(f"its parts do not add up to {extent}")
    if not c.optional(1) and not c.attr("keepdims", 1):
        return x.unstack(axis)
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [x.slice(axis, span(*pair)) for pair in ends]


def _joined(items: Tensors, c: Call) -> Tensor:
    new = c.attr("new_axis", 0)
    return (stack if new else concat)(items, c.axis(c.attr("axis"), items[0].rank + new))


# Each is given the sequence that is its first input, if that is one.
OPERATORS: dict[str, Callable[[Tensors, Call], Tensor | Tensors]] = {
    "ConcatFromSequence": _joined,
    "SequenceAt": lambda items, c: items[_position(c, 1, len(items), 0)],
    "SequenceConstruct": lambda _, c: c.tensors,
    "SequenceEmpty": lambda _, c: [],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda items, c: constant(len(items), "int64"),
    "SplitToSequence": _split,
}
