"""Lets a network for ranges have tensors that are empty at some of its sizes.

A call whose result is empty is skipped. Its kernel is still searched at those sizes, and a run
still works out its formulas there, so it is rewritten to have at least one element everywhere.
Wherever the call does run, all of its numbers stay as they were.

No call may have an empty input and a result that is not. The frontend sees to that: a sum over an
axis that may be empty, for one, is given a zero to add.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from crosstune.graph.network import KernelCall, Network
from crosstune.kernel.types import Kernel, Operand, Shape
from crosstune.sizes import (
    count_variable,
    is_variable,
    larger,
    may_be_zero,
    past_first_zeros,
    point_where_positive,
    smaller,
    substituted,
)


def with_empty_results_skipped(network: Network) -> Network:
    """This comes last: afterwards a kernel's extents may differ from those of its call's views."""
    return replace(network, calls=tuple(filter(None, map(_skipped_if_empty, network.calls))))


def _skipped_if_empty(call: KernelCall) -> KernelCall | None:
    """Returns None for a call that never runs."""
    if not (extents := list(filter(may_be_zero, call.output.shape))):
        return call
    skipped = 1 - math.prod(smaller(extent, 1) for extent in extents)
    kernel = call.kernel
    # Most extents are 0 only at the start of a range, which leaves simple formulas.
    for stand_ins in (past_first_zeros, _at_a_point_that_runs):
        if size := [x for x in kernel.output.shape if may_be_zero(x)]:
            kernel = _with_variables(kernel, stand_ins(math.prod(size)))
    if 0 in kernel.output.shape:
        return None
    # These are all positive now, but bounds cannot always show that, and tiles are fitted to those.
    doubted = set(filter(may_be_zero, kernel.output.shape))

    def positive(shape: Shape) -> Shape:
        return tuple(larger(x, 1) if x in doubted else x for x in shape)

    attrs = tuple((name, positive(x) if name == "shape" else x) for name, x in kernel.attrs)  # type: ignore[arg-type]
    kernel = _with_operands(kernel, lambda x: replace(x, shape=positive(x.shape)))
    return replace(call, kernel=replace(kernel, attrs=attrs), skipped=skipped)


def _at_a_point_that_runs(size: Any) -> dict[int, Any]:
    """Where `size` is 0, all of its variables take their values from one point where it is not."""
    runs, found = smaller(size, 1), {}
    for number, value in point_where_positive(size).items():
        last = size.variables[number]
        chosen = value + runs * (count_variable(number, last) - value)
        found[number] = smaller(larger(chosen, 0), last)
    return found


def _with_variables(kernel: Kernel, variables: Mapping[int, Any]) -> Kernel:
    def new(value: Any) -> Any:
        return tuple(map(new, value)) if type(value) is tuple else substituted(value, variables)

    def operand(old: Operand) -> Operand:
        shape = new(old.shape)
        pairs = zip(shape, new(old.strides), strict=True)
        strides = (stride if is_variable(extent) or extent > 1 else 0 for extent, stride in pairs)
        return replace(old, shape=shape, strides=tuple(strides))

    return replace(
        _with_operands(kernel, operand),
        attrs=new(kernel.attrs),
        epilogue=tuple(step._replace(value=new(step.value)) for step in kernel.epilogue),
        prologue=tuple(step._replace(value=new(step.value)) for step in kernel.prologue),
        flops=new(kernel.flops),
    )


def _with_operands(kernel: Kernel, change: Callable[[Operand], Operand]) -> Kernel:
    return replace(kernel, inputs=tuple(map(change, kernel.inputs)), output=change(kernel.output))
