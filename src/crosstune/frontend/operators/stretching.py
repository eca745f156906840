"""Broadcasting along a size that varies, and may be 1 in a call.

A batch of queries may meet a batch of items with as many rows, or with one row for all of them.
Which it is shows only as the model runs. So the tensor that may have one row is *stretched*: a
look-up repeats that row, or else copies each row in turn, and fails if the sizes do not fit.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from crosstune.graph import ops
from crosstune.graph.nodes import Node, has_weights
from crosstune.kernel.steps import ELEMENTWISE
from crosstune.sizes import (
    Constraint,
    MayBroadcast,
    is_variable,
    larger,
    may_be_zero,
    smaller,
    value_at,
)

_DEEPEST_SCORES = 4  # Elementwise operators between an attention's product and its mask.


class Stretcher:
    def __init__(self, sizes: Mapping[str, Any], pairs: Collection[tuple[str, str]]) -> None:
        """`sizes` are the inputs', by name. In each pair the first may be 1 beside the second."""
        self._sizes, self._pairs = sizes, pairs
        # For each extent that is an input's size, or the broadcast of several, their names.
        self._names: dict[Any, set[str]] = {
            size: {name} for name, size in sizes.items() if is_variable(size)
        }
        self._stretched: dict[tuple[Node, int, Any], Node] = {}

    def aligned(self, nodes: Sequence[Node], last_axes: int = 0) -> list[Node]:
        """Stretches them until their sizes agree, in all axes but the `last_axes`."""
        nodes = list(nodes)
        for axis in range(-max(len(x.shape) for x in nodes), -last_axes):
            extents = {n: x.shape[axis] for n, x in enumerate(nodes) if len(x.shape) >= -axis}
            varying = list(dict.fromkeys(filter(is_variable, extents.values())))
            if not varying or any(extent not in self._names for extent in varying):
                continue
            common: Any = functools.reduce(self._common, varying)
            fixed = max((x for x in extents.values() if not is_variable(x)), default=1)
            if fixed > 1 and _is_one_or(common, fixed):
                common = fixed
            for n in (n for n, x in extents.items() if is_variable(x) and x != common):
                nodes[n] = self._stretch(nodes[n], len(nodes[n].shape) + axis, common)
        return nodes

    def _common(self, a: Any, b: Any) -> Any:
        """Returns the extent of the result. Raises MayBroadcast for a pair that is not allowed."""
        first, second = self._names[a], self._names[b]
        a_stretches, b_stretches = (
            self._may_stretch(first, second),
            self._may_stretch(second, first),
        )
        if a_stretches and b_stretches:
            sizes = [self._sizes[name] for name in sorted(first | second)]
            common = functools.reduce(larger, sizes)
            for size in filter(may_be_zero, sizes):  # Beside 1, it is 0 that counts.
                common = smaller(common, size * common.bounds[1])
            self._names.setdefault(common, first | second)
            return common
        if a_stretches or b_stretches:
            return b if a_stretches else a
        pairs = sorted(itertools.product(first - second or first, second - first or second))
        new = (x for x in pairs if x not in self._pairs and x[::-1] not in self._pairs)
        numbers = sorted(min(self._sizes[name].variables) for name in next(new, pairs[0]))
        raise MayBroadcast(numbers[1], other=numbers[0])

    def _may_stretch(self, names: set[str], beside: set[str]) -> bool:
        return all(pair in self._pairs for pair in itertools.product(names - beside, beside))

    def _stretch(self, x: Node, axis: int, extent: Any) -> Node:
        if x.shape[axis] == 1:
            return x
        if (key := (x, axis, extent)) not in self._stretched:
            if _is_scores(x, axis):  # Its factors are stretched, so that attention is still found.
                args = [self._stretch(arg, axis, extent) for arg in x.args]
                is_product = x.op == "matmul"
                new = (
                    ops.matmul(*args) if is_product else ops.elementwise(x.op, *args, dtype=x.dtype)
                )
            else:
                new = self._looked_up(x, axis, extent)
            self._stretched[key] = new
        return self._stretched[key]

    def _looked_up(self, x: Node, axis: int, extent: Any) -> Node:
        rows, table = x.shape[axis], ops.never_empty(x, axis, 0)
        step = smaller(larger(rows - 1, 1 - rows), 1)  # It is 0 for one row, and else 1.
        misfit = step * smaller(larger(rows - extent, extent - rows), 1)
        places = ops.elementwise("multiply", ops.counting(extent), ops.const(step))
        places = ops.elementwise("add", places, ops.const(misfit * (rows + 1)))
        names = sorted(self._names[rows] | self._names.get(extent, set()))
        may_be_one = [name for name in names if any(name == pair[0] for pair in self._pairs)]
        error = f"the sizes {' and '.join(names)} have to be equal, "
        return ops.gather(table, places, axis, f"{error}unless {' or '.join(may_be_one)} is 1")


def _is_one_or(size: Any, fixed: int) -> bool:
    """Whether a size has just those two values. If it also has others, they are ruled out."""
    if len(size.variables) > 1:
        return False
    ((number, last),) = size.variables.items()
    allowed = np.isin(value_at(size, {number: np.arange(last + 1)}), (1, fixed))
    if allowed.sum() == 2 and not allowed.all():
        raise Constraint(number, allowed)
    return bool(allowed.all())


def _is_scores(x: Node, axis: int, depth: int = _DEEPEST_SCORES) -> bool:
    """Whether it is elementwise on a product of activations, and the axis is one of its batch."""
    if x.op == "matmul":
        return not has_weights(x) and axis < len(x.shape) - 2
    whole = (arg for arg in x.args if arg.shape == x.shape)
    return x.op in ELEMENTWISE and depth > 0 and any(_is_scores(y, axis, depth - 1) for y in whole)


# That of the conversion in progress.
STRETCHER: ContextVar[Stretcher | None] = ContextVar("stretcher", default=None)
