"""Constructors of nodes, which fold constants and settle the layout as they go.

Convolutions and poolings work with channels last, between two transposes. Every constructor here
moves a transpose from its arguments to its result, where the next convolution's cancels it. So
activations keep one layout, and only a model's inputs and outputs are seen in their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from crosstune.arrays import Array
from crosstune.graph.nodes import VIEWS, Node
from crosstune.graph.views import View
from crosstune.kernel import steps
from crosstune.kernel.types import Shape
from crosstune.sizes import (
    Positions,
    Size,
    broadcast_shapes,
    count_of,
    is_fixed,
    larger,
    largest,
    may_be_zero,
    simplest,
    smallest,
    span,
)

_COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum", "equal", "not_equal"})
COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal"})
_MOST_WRITTEN_OUT = 1 << 16


def const(value: Any, dtype: str | None = None, steps: Array | None = None) -> Node:
    """Dequantised weights are whole multiples of their `steps`, which lead back to the bytes."""
    if isinstance(value, Size):
        return Node("size", (), (), dtype or "int64", {"value": value})
    array = np.asarray(value, dtype)
    attrs = {} if steps is None else {"steps": np.broadcast_to(steps, array.shape)}
    return Node("const", (), array.shape, array.dtype.name, {"value": array, **attrs})


def _moved(x: Node, move: Callable[[Array], Array]) -> Node:
    return const(
        move(x.attrs["value"]), steps=move(x.attrs["steps"]) if "steps" in x.attrs else None
    )


def _repeats_constant(x: Node) -> bool:
    return x.op == "broadcast" and x.args[0].op == "const" and is_fixed(x.shape)


def written_out(x: Node) -> Node:
    """A repeated constant as a plain one, for where it would else be copied in every run."""
    return const(np.broadcast_to(x.args[0].attrs["value"], x.shape)) if _repeats_constant(x) else x


def _narrowed(x: Node) -> Node:
    """Exporters write out masks that hold one value. A layer's own vector is left as it is."""
    if x.op != "const" or math.prod(x.shape[:-1]) <= 1 or not x.size:
        return x
    first = x.attrs["value"].flat[0]
    return broadcast(const(first), x.shape) if (x.attrs["value"] == first).all() else x


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if x.op == "reshape":
        x = x.args[0]
    if shape == x.shape:
        return x
    if x.op == "size":
        return Node(x.op, (), shape, x.dtype, x.attrs)
    if x.op == "broadcast" and x.args[0].op == "const" and x.args[0].size == 1:
        return broadcast(reshape(x.args[0], ()), shape)
    if x.op == "const" or (_repeats_constant(x) and x.size <= _MOST_WRITTEN_OUT):
        return _moved(written_out(x), lambda array: array.reshape(shape))
    if x.op == "transpose" and x.size:
        source = View.whole("arena", x.args[0].shape, x.dtype)
        if view := source.transposed(x.attrs["order"]).reshaped(shape):
            # The axes in memory order, where those of extent 1 keep their places.
            long = (axis for axis, extent in enumerate(shape) if extent > 1)
            ordered = iter(sorted(long, key=lambda axis: -largest(view.strides[axis])))
            order = [next(ordered) if extent > 1 else axis for axis, extent in enumerate(shape)]
            return transpose(reshape(x.args[0], [shape[axis] for axis in order]), inverse(order))
    return Node("reshape", (x,), shape, x.dtype)


def transpose(x: Node, order: Sequence[int]) -> Node:
    if x.op == "transpose":
        x, order = x.args[0], [x.attrs["order"][axis] for axis in order]
    if list(order) == sorted(order):
        return x
    if x.op == "const":
        return _moved(x, lambda array: array.transpose(order))
    shape = tuple(x.shape[axis] for axis in order)
    return Node("transpose", (x,), shape, x.dtype, {"order": tuple(order)})


def with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - len(x.shape)) + x.shape)


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    x = with_rank(x.args[0] if x.op == "broadcast" else x, len(shape))
    return x if x.shape == tuple(shape) else Node("broadcast", (x,), tuple(shape), x.dtype)


def sliced(x: Node, axis: int, positions: Positions) -> Node:
    """`positions` must rise."""
    if count_of(positions) == x.shape[axis]:
        return x
    if x.op == "const" and isinstance(positions, range):
        index = slice(positions.start, positions.stop, positions.step)
        return _moved(x, lambda array: array[(*[slice(None)] * axis, index)])
    if x.op == "transpose":
        order = x.attrs["order"]
        return transpose(sliced(x.args[0], order[axis], positions), order)
    shape = (*x.shape[:axis], count_of(positions), *x.shape[axis + 1 :])
    return Node("slice", (x,), shape, x.dtype, {"axis": axis, "positions": positions})


def viewed_as(view: Node, x: Node) -> Node:
    """The same view, of another tensor."""
    if view.op == "slice":
        return sliced(x, view.attrs["axis"], view.attrs["positions"])
    if view.op == "transpose":
        return transpose(x, view.attrs["order"])
    return reshape(x, view.shape) if view.op == "reshape" else broadcast(x, view.shape)


def elementwise(op: str, *operands: Node | float, dtype: str | None = None) -> Node:
    """Python numbers take the type of the last node among the operands."""
    like = [x for x in operands if isinstance(x, Node)][-1].dtype
    args = [x if isinstance(x, Node) else const(x, like) for x in operands]
    dtype = dtype or ("bool" if op in COMPARISONS else args[-1].dtype)
    if op == "cast" and args[0].dtype == dtype:
        return args[0]
    if op == "cast" and args[0].op == "size" and (args[0].dtype, dtype) == ("int64", "float32"):
        return Node("size", (), args[0].shape, dtype, args[0].attrs)
    if op in _COMMUTATIVE and args[0].op == "const":
        args.reverse()
    shape = broadcast_shapes(*(x.shape for x in args))
    args = args if all(x.op == "const" for x in args) else list(map(_narrowed, args))
    if any(x.op == "broadcast" for x in args):
        narrow = (x.args[0] if x.op == "broadcast" else x for x in args)
        return broadcast(elementwise(op, *narrow, dtype=dtype), shape)
    if all(x.op == "const" for x in args):
        values = [x.attrs["value"] for x in args]
        scales = values[1] if op == "dequantize_linear" else None
        return const(steps.apply(op, values, dtype), steps=scales)

    args = [with_rank(x, len(shape)) for x in args]
    orders = {x.attrs["order"] for x in args if x.op == "transpose"}
    # A kernel's result keeps the layout that it has, so that this can fuse with it.
    whole = {x.op for x in args if x.shape == shape} - {"const", "input", "generic"}
    if len(orders) == 1 and whole == {"transpose"}:
        order = orders.pop()
        inner = [transpose(x, inverse(order)) for x in args]
        return transpose(_under_reshapes(op, inner, dtype), order)
    return _under_reshapes(op, args, dtype)


def _under_reshapes(op: str, args: Sequence[Node], dtype: str) -> Node:
    """The operator applied before a reshape that all its tensors share, where it can fuse."""
    shape = broadcast_shapes(*(x.shape for x in args))
    tensors = [x for x in args if x.scalar is None]
    reshaped = all(x.op == "reshape" and x.shape == shape for x in tensors)
    if reshaped and len({x.args[0].shape for x in tensors}) == 1:
        inner = (x.args[0] if x.scalar is None else reshape(x, ()) for x in args)
        return reshape(elementwise(op, *inner, dtype=dtype), shape)
    return Node(op, tuple(args), shape, dtype)


def reduce(op: str, x: Node, axes: Sequence[int]) -> Node:
    """A sum, product, max or min that keeps its axes, or a softmax."""
    axes = tuple(sorted(axis for axis in {a % len(x.shape) for a in axes} if x.shape[axis] > 1))
    if not axes:
        return x if op != "softmax" else elementwise("exp", elementwise("subtract", x, x))
    if x.op == "const" and op != "softmax":
        value = steps.REDUCTIONS[op](x.attrs["value"], axis=axes, keepdims=True)
        return const(value, x.dtype)
    if x.op == "transpose":
        order = x.attrs["order"]
        return transpose(reduce(op, x.args[0], [order[axis] for axis in axes]), order)
    if op != "softmax":
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
        return Node(op, (x,), shape, x.dtype, {"axes": axes})
    # Older opsets flatten the scores around a softmax, which would hide an attention.
    if x.op == "reshape" and axes == (len(x.shape) - 1,) and x.args[0].shape[-1] == x.shape[-1]:
        return reshape(reduce(op, x.args[0], [-1]), x.shape)
    return Node(op, (x,), x.shape, x.dtype, {"axes": axes})


def mean(x: Node, axes: Sequence[int]) -> Node:
    count = math.prod(x.shape[axis] for axis in {a % len(x.shape) for a in axes})
    return elementwise("divide", reduce("sum", x, axes), count)


def concat(parts: Sequence[Node], axis: int) -> Node:
    axis %= len(parts[0].shape)
    parts = [part for part in parts if part.size] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if all(part.op == "const" or _repeats_constant(part) for part in parts):
        return const(np.concatenate([written_out(part).attrs["value"] for part in parts], axis))
    main = max(parts, key=lambda part: largest(part.size))
    if main.op == "transpose":
        order = main.attrs["order"]
        inner = [transpose(part, inverse(order)) for part in parts]
        return transpose(_joined(inner, order[axis]), order)
    return _joined(parts, axis)


def _joined(parts: Sequence[Node], axis: int) -> Node:
    shape = list(parts[0].shape)
    shape[axis] = simplest(sum(part.shape[axis] for part in parts))
    return Node("concat", tuple(parts), tuple(shape), parts[0].dtype, {"axis": axis})


def never_empty(x: Node, axis: int, fill: float) -> Node:
    """Returns `x`, with one slice of `fill` along that axis at the sizes where it has none."""
    if not may_be_zero(extent := x.shape[axis]):
        return x
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    filler = broadcast(const(fill, x.dtype), (*before, larger(1 - extent, 0), *after))
    return Node(
        "concat", (x, filler), (*before, larger(extent, 1), *after), x.dtype, {"axis": axis}
    )


def counting(extent: int, axis: int = 0, rank: int = 1, dtype: str = "int64") -> Node:
    """0, 1, 2 and so on, shaped to broadcast along one axis."""
    shape = [largest(extent) if a == axis else 1 for a in range(rank)]
    return sliced(const(np.arange(largest(extent)).reshape(shape), dtype), axis, span(0, extent))


def without_zeros(x: Node, axis: int) -> tuple[Node, int, int]:
    """What is left without any zeros that were joined to that axis's ends, and their extents."""
    if x.op == "transpose":
        inner, before, after = without_zeros(x.args[0], x.attrs["order"][axis])
        return transpose(inner, x.attrs["order"]), before, after
    if x.op == "concat" and x.attrs["axis"] == axis:
        kept = [number for number, part in enumerate(x.args) if not _is_zero(part)]
        if len(kept) == 1 and not may_be_zero(x.args[kept[0]].shape[axis]):
            before, inner = sum(part.shape[axis] for part in x.args[: kept[0]]), x.args[kept[0]]
            return inner, before, x.shape[axis] - inner.shape[axis] - before
    return x, 0, 0


def _is_zero(x: Node) -> bool:
    return _is_zero(x.args[0]) if x.op in VIEWS else x.scalar == 0


def matmul(a: Node, b: Node) -> Node:
    """Both have two axes or more. A constant matrix on the right stays one, to be packed."""
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if b.op == "const" and math.prod(b.shape[:-2]) == 1:
        b = reshape(b, b.shape[-2:])
    else:
        b = broadcast(b, (*batch, *b.shape[-2:]))
    return Node("matmul", (broadcast(a, (*batch, *a.shape[-2:])), b), shape, a.dtype)


def gather(table: Node, indices: Node, axis: int, error: str = "") -> Node:
    """Negative indices count from the end. One that is out of range fails the run with `error`."""
    axis %= len(table.shape)
    before, extent, after = table.shape[:axis], table.shape[axis], table.shape[axis + 1 :]
    shape = (*before, *indices.shape, *after)
    if indices.op == "const" and table.op == "const":
        return const(np.take(table.attrs["value"], indices.attrs["value"], axis))
    if indices.scalar is not None and -smallest(extent) <= indices.scalar < smallest(extent):
        position = int(indices.scalar) + extent * (indices.scalar < 0)
        return reshape(sliced(table, axis, span(position, position + 1)), shape)
    if table.op == "transpose" and len(indices.shape) == 1:
        order = table.attrs["order"]
        if order[axis] < len(order) - 1:  # Along the last axis, it would copy single values.
            return transpose(gather(table.args[0], indices, order[axis], error), order)
    outer, inner = math.prod(before), math.prod(after)
    args = reshape(table, (outer, extent, inner)), reshape(indices, (indices.size,))
    rows = Node("gather", args, (outer, indices.size, inner), table.dtype, {"error": error})
    return reshape(rows, shape)
