"""How a node computes just some of its rows, and which rows of its arguments that takes.

A tensor's rows lie along its first axis that is longer than 1: an image's lines, a batch's members
or a sequence's tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from crosstune.arithmetic import ceil_div
from crosstune.graph import ops
from crosstune.graph.nodes import Node, has_weights
from crosstune.kernel.geometry import WindowAxis
from crosstune.kernel.steps import ELEMENTWISE, REDUCTIONS

# It gives an argument: those rows of it, or with None all of it.
Fetch = Callable[[Node, range | None], Node]


def row_axis(node: Node) -> int:
    return next((axis for axis, extent in enumerate(node.shape) if extent > 1), 0)


def row_count(node: Node) -> int:
    return node.shape[row_axis(node)] if node.shape else 1


def _window(node: Node) -> WindowAxis | None:
    """That which slides along its rows."""
    if node.op not in ("conv", "pool") or (axis := row_axis(node)) not in (1, 2):
        return None
    settings = (node.attrs[name][axis - 1] for name in ("window", "strides", "dilations", "pads"))
    return WindowAxis(node.args[0].shape[axis], node.shape[axis], *settings)


def read_by_rows(node: Node) -> list[Node]:
    """The arguments of which a band needs only a band. It is empty if there can be no bands."""
    if row_count(node) == 1 or not node.args:
        return []
    axis, first, op = row_axis(node), node.args[0], node.op
    if op in ELEMENTWISE or (op == "concat" and node.attrs["axis"] != axis):
        return [x for x in node.args if x.shape[axis] > 1]
    if op == "reshape":
        counts = row_count(node), row_count(first)
        return [first] * (max(counts) % min(counts) == 0)
    if op == "transpose":
        return [first] * (node.attrs["order"][axis] == row_axis(first))
    is_outer = axis < len(node.shape) - 1
    if window := _window(node):  # No output may lie wholly in the padding.
        able = window.pad < window.reach(1) and window.source(window.outputs - 1) < window.inputs
    elif op == "gather" and axis == 1:
        known = node.args[1].attrs["value"] if node.args[1].op == "const" else None
        able = known is not None and 0 <= known.min() <= known.max() < first.shape[1]
    elif op == "slice":
        able = node.attrs["axis"] != axis
    else:
        able = op in ("softmax", *REDUCTIONS) and axis not in node.attrs["axes"]
        able |= is_outer and (op in ("pool", "gather") or has_weights(node))
    return [first] * (able and row_axis(first) == axis)


def whole_rows(node: Node) -> int:
    """Its bands have to end at multiples of this."""
    return ceil_div(row_count(node), row_count(node.args[0])) if node.op == "reshape" else 1


def band_of(node: Node, rows: range, fetch: Fetch) -> Node:
    axis, banded, wanted = row_axis(node), read_by_rows(node), rows
    attrs: dict[str, Any] = dict(node.attrs)
    args = list(node.args)
    if window := _window(node):
        top = window.source(rows.start)
        wanted = range(max(top, 0), min(top + window.reach(len(rows)), window.inputs))
        pads = enumerate(attrs["pads"], 1)
        attrs["pads"] = tuple(max(-top, 0) if at == axis else pad for at, pad in pads)
    elif node.op == "reshape":
        ours, theirs = row_count(node), row_count(args[0])
        wanted = range(rows.start * theirs // ours, rows.stop * theirs // ours)
    elif node.op == "gather" and axis == 1:
        indices = args[1].attrs["value"][rows.start : rows.stop]
        wanted = range(int(indices.min()), int(indices.max()) + 1)
        args[1] = ops.const(indices - wanted.start)
    shape = (*node.shape[:axis], len(rows), *node.shape[axis + 1 :])
    parts = tuple(fetch(x, wanted if x in banded else None) for x in args)
    return Node(node.op, parts, shape, node.dtype, attrs)
