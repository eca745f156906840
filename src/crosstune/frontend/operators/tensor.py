"""Nodes of the graph, with as much of NumPy's manner as the converters need.

Each operation checks its operands, which `graph.ops` takes on trust.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstune.dtypes import HALVES, loaded_as
from crosstune.frontend.limits import check_size
from crosstune.frontend.operators.stretching import STRETCHER
from crosstune.frontend.refusal import Refusal
from crosstune.graph import ops
from crosstune.graph.nodes import Node
from crosstune.kernel.types import Shape
from crosstune.rounding import rounded
from crosstune.sizes import (
    Positions,
    Size,
    Undecided,
    at_least,
    broadcast_shapes,
    count_of,
    equal,
    is_fixed,
    is_variable,
    is_zero_with,
    largest,
    may_be_zero,
    span,
)

_OF_FLOATS = frozenset(
    {"sqrt", "power", "remainder", "floor", "ceil", "round", "log", "log1p", "exp", "expm1"}
    | {"sin", "cos", "atan", "erf", "tanh", "sigmoid", "gelu"}
)
_OF_INTEGERS = frozenset({"bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"})


class Tensor:
    __array_ufunc__ = None  # So that an array on the left hands the operation over.

    def __init__(self, node: Node, formulas: NDArray[Any] | None = None) -> None:
        """`formulas` are its elements, if those follow from the sizes of a model for ranges."""
        self.formulas = formulas
        self.shape, self.dtype, self.rank, self.size = (
            node.shape,
            node.dtype,
            len(node.shape),
            node.size,
        )
        check_size(self.shape)
        if not all(at_least(n, 0) for n in filter(is_variable, self.shape)):
            raise Refusal("one of its tensors has a negative extent at every size")
        self.node = node if self.size else _empty(self.shape, self.dtype)

    @property
    def is_constant(self) -> bool:
        return self.node.op == "const"

    @property
    def is_float(self) -> bool:
        return np.dtype(self.dtype).kind == "f"

    @property
    def value(self) -> NDArray[Any]:
        if self.formulas is not None:
            if self.is_float:
                raise Undecided
            return self.formulas
        if (node := ops.written_out(self.node)).op != "const":
            raise Refusal("it needs a value that is not known until the model runs")
        return np.asarray(node.attrs["value"])

    def __add__(self, other: Value) -> Tensor:
        return apply("add", self, other)

    def __sub__(self, other: Value) -> Tensor:
        return apply("subtract", self, other)

    def __rsub__(self, other: Value) -> Tensor:
        return apply("subtract", other, self)

    def __mul__(self, other: Value) -> Tensor:
        return apply("multiply", self, other)

    def __truediv__(self, other: Value) -> Tensor:
        return apply("divide", self, other)

    def __matmul__(self, other: Value) -> Tensor:
        return matmul(self, other if isinstance(other, Tensor) else constant(other, self.dtype))

    def __neg__(self) -> Tensor:
        return apply("negative", self)

    def __lt__(self, other: Value) -> Tensor:  # type: ignore[misc]
        return apply("less", self, other)

    def __le__(self, other: Value) -> Tensor:  # type: ignore[misc]
        return apply("less_equal", self, other)

    def __gt__(self, other: Value) -> Tensor:  # type: ignore[misc]
        return apply("less", other, self)

    def __ge__(self, other: Value) -> Tensor:  # type: ignore[misc]
        return apply("less_equal", other, self)

    def __and__(self, other: Value) -> Tensor:
        return apply("minimum", self, other)

    def __or__(self, other: Value) -> Tensor:
        return apply("maximum", self, other)

    def equals(self, other: Value) -> Tensor:
        return apply("equal", self, other)

    def cast(self, dtype: str) -> Tensor:
        """Values of a half type are held in float32, and only constants are rounded to it."""
        if dtype in HALVES and self.is_constant:
            return constant(rounded(self.value, dtype))
        return Tensor(ops.elementwise("cast", self.node, dtype=loaded_as(dtype)))

    def reshape(self, *shape: int) -> Tensor:
        known = math.prod(extent for extent in shape if extent != -1) or 1
        filled: list[Any] = [self.size // known if extent == -1 else extent for extent in shape]
        filled = [extent if is_variable(extent) else int(extent) for extent in filled]
        fits = shape.count(-1) <= 1 and all(at_least(extent, 0) for extent in filled)
        if not (fits and equal(math.prod(filled), self.size)):
            raise Refusal(f"a tensor of shape {shown(self.shape)} cannot become {shown(shape)}")
        return Tensor(ops.reshape(self.node, filled))

    def broadcast(self, *shape: int) -> Tensor:
        if common_shape(self.shape, shape) != shape:
            raise Refusal(f"a tensor of shape {shown(self.shape)} does not fit into {shown(shape)}")
        return made(shape, self.dtype, lambda: ops.broadcast(self.node, shape))

    def transpose(self, *order: int) -> Tensor:
        if sorted(order) != list(range(self.rank)):
            raise Refusal(f"{list(order)} is no order of {self.rank} axes")
        return Tensor(ops.transpose(self.node, order))

    def move(self, axis: int, to: int) -> Tensor:
        order = list(range(self.rank))
        order.insert(to % self.rank, order.pop(axis))
        return self.transpose(*order)

    def slice(self, axis: int, positions: Positions) -> Tensor:
        if isinstance(positions, range) and (positions.step < 0 or not positions):
            return self.take(np.array(positions, np.int64), axis)
        if positions.step < 0:
            return self.take(counting(count_of(positions)) * positions.step + positions.start, axis)
        last = positions.start + (count_of(positions) - 1) * positions.step
        is_inside = largest(positions.stop - self.shape[axis]) <= 0
        if not at_least(positions.start, 0) or not (
            is_inside or at_least(self.shape[axis], last + 1)
        ):
            raise Refusal(f"it reads past the end of an axis of {self.shape[axis]}")
        return Tensor(ops.sliced(self.node, axis % self.rank, positions))

    def split(self, count: int, axis: int) -> list[Tensor]:
        size = self.shape[axis] // count
        return [self.slice(axis, span(n * size, (n + 1) * size)) for n in range(count)]

    def unstack(self, axis: int) -> list[Tensor]:
        rest = [extent for a, extent in enumerate(self.shape) if a != axis % self.rank]
        return [part.reshape(*rest) for part in self.split(self.shape[axis], axis)]

    def take(self, indices: Tensor | NDArray[Any], axis: int) -> Tensor:
        """Negative indices count from the end, and one that is out of range fails the run."""
        at = indices if isinstance(indices, Tensor) else constant(indices, "int64")
        axis, extent = axis % self.rank, self.shape[axis]
        if np.dtype(at.dtype).kind not in "iu":
            raise Refusal(f"its indices are {at.dtype}")
        ends = (int(at.value.min()), int(at.value.max())) if at.is_constant and at.size else ()
        fits = at_least(extent, max(-ends[0], ends[1] + 1)) if ends else _stays_within(at, extent)
        shape = (*self.shape[:axis], *at.shape, *self.shape[axis + 1 :])
        if not (fits and (is_zero_with(math.prod(shape), extent) or at_least(extent, 1))):
            raise Refusal(f"it indexes past the end of an axis of {extent}")
        return made(shape, self.dtype, lambda: ops.gather(self.node, at.node, axis))

    def reduce(self, op: str, axes: Sequence[int], keep: bool = True) -> Tensor:
        """`op` is sum, mean, prod, max or min."""
        axes = [axis % self.rank for axis in axes]
        shape = [1 if axis in axes else n for axis, n in enumerate(self.shape)]
        if not self.size:
            result = constant(_of_nothing(op, self.dtype), self.dtype).broadcast(*shape)
        elif not all(is_zero_with(math.prod(shape), self.shape[axis]) for axis in axes):
            node, fill = self.node, _of_nothing(op, self.dtype)
            for axis in axes:
                node = ops.never_empty(node, axis, fill)
            result = Tensor(node).reduce(op, axes)
        else:
            result = Tensor(
                ops.mean(self.node, axes) if op == "mean" else ops.reduce(op, self.node, axes)
            )
        kept = (n for axis, n in enumerate(self.shape) if axis not in axes)
        return result if keep else result.reshape(*kept)

    def softmax(self, axis: int) -> Tensor:
        return made(
            self.shape, floats(self).dtype, lambda: ops.reduce("softmax", self.node, [axis])
        )

    def pad(self, axis: int, before: int, after: int, fill: Value = 0) -> Tensor:
        axis %= self.rank
        filler = (fill if isinstance(fill, Tensor) else constant(fill, self.dtype)).reshape()
        if not is_fixed((before, after)) and not may_be_zero(self.shape[axis]):
            places = counting(before + self.shape[axis] + after) - before
            inside = clip(places, 0, self.shape[axis] - 1)
            kept = places.equals(inside).reshape(-1, *[1] * (self.rank - 1 - axis))
            return where(kept, self.take(inside, axis), filler)
        ends = [
            [filler.broadcast(*self.shape[:axis], extent, *self.shape[axis + 1 :])]
            if extent
            else []
            for extent in (before, after)
        ]
        return concat([*ends[0], self, *ends[1]], axis)


Value = Tensor | NDArray[Any] | float


def constant(value: Any, dtype: str | None = None) -> Tensor:
    if isinstance(value, Size):
        return Tensor(ops.const(value, dtype))
    array = np.asarray(value, dtype)
    return Tensor(ops.const(array.astype(np.float32) if array.dtype.name in HALVES else array))


def of_sizes(values: Any, dtype: str = "int64") -> Tensor:
    """Of ints and sizes."""
    array = np.array(values, object)
    if is_fixed(list(array.flat)):
        return constant(array, dtype)
    parts = [ops.reshape(ops.const(x, dtype), [1]) for x in array.flat]
    return Tensor(ops.reshape(ops.concat(parts, 0), array.shape), array)


def counting(extent: int, axis: int = 0, rank: int = 1, dtype: str = "int64") -> Tensor:
    """0, 1, 2 and so on, shaped to broadcast along one axis."""
    check_size([largest(extent)])
    return Tensor(ops.counting(extent, axis % rank, rank, dtype))


def _of_nothing(op: str, dtype: str) -> float:
    """Returns what a reduction gives for no values. The mean is ONNX Runtime's."""
    known = {"sum": 0, "prod": 1, "mean": 0}
    return known[op] if op in known else extreme(dtype, highest=op == "min")


def _stays_within(indices: Tensor, extent: int) -> bool:
    """Positions that are the start of a constant, such as a sequence's, limit how long that is."""
    node = indices.node
    while node.op in ("reshape", "broadcast"):
        node = node.args[0]
    if node.op != "slice" or node.args[0].op != "const" or is_variable(extent):
        return True
    values, positions = node.args[0].attrs["value"], node.attrs["positions"]
    beyond = np.nonzero(values >= extent)[node.attrs["axis"]]
    return not beyond.size or positions.step != 1 or at_least(int(beyond.min()), positions.stop)


def shown(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def made(shape: Sequence[int], dtype: str, make: Callable[[], Node]) -> Tensor:
    """Refuses what is too large before it is made, and never makes what is empty."""
    check_size(shape)
    return Tensor(make() if all(shape) else _empty(shape, dtype))


def _empty(shape: Sequence[int], dtype: str) -> Node:
    """Returns a tensor with an axis of extent 0. Its other extents may vary."""
    fixed = [1 if is_variable(extent) else extent for extent in shape]
    return ops.broadcast(ops.const(np.empty(fixed, dtype)), shape)


def floats(x: Tensor) -> Tensor:
    if not x.is_float:
        raise Refusal(f"it is for floats, and is given {x.dtype}")
    return x


def common_shape(*shapes: Shape) -> Shape:
    try:
        return broadcast_shapes(*shapes)
    except ValueError:
        raise Refusal(f"the shapes {' and '.join(map(shown, shapes))} do not broadcast") from None


def alike(*values: Value) -> list[Tensor]:
    """Numbers and arrays take the type of the tensors, which must have just one."""
    dtype, *others = dict.fromkeys(x.dtype for x in values if isinstance(x, Tensor)) or ["float32"]
    if others:
        raise Refusal(f"it mixes {dtype} with {others[0]}")
    return [x if isinstance(x, Tensor) else constant(x, dtype) for x in values]


def aligned(tensors: Sequence[Tensor], last_axes: int = 0) -> Sequence[Tensor]:
    """Stretches those that broadcast along a size that varies. The `last_axes` stay as they are."""
    if not (stretcher := STRETCHER.get()):
        return tensors
    nodes = stretcher.aligned([x.node for x in tensors], last_axes)
    return [x if node is x.node else Tensor(node) for x, node in zip(tensors, nodes, strict=True)]


def _elementwise(op: str, args: Sequence[Tensor]) -> Tensor:
    args = aligned(args)
    shape = common_shape(*(x.shape for x in args))
    dtype = "bool" if op in ops.COMPARISONS else args[-1].dtype
    return made(shape, dtype, lambda: ops.elementwise(op, *(x.node for x in args)))


def apply(op: str, *operands: Value) -> Tensor:
    """One of `kernel.steps.ELEMENTWISE`."""
    args = alike(*operands)
    if op in _OF_FLOATS:
        floats(args[0])
    if op in _OF_INTEGERS and args[0].is_float:
        raise Refusal(f"it is for integers, and is given {args[0].dtype}")
    return _elementwise(op, args)


def where(condition: Tensor | NDArray[Any], then: Value, otherwise: Value) -> Tensor:
    test = condition.cast("bool") if isinstance(condition, Tensor) else constant(condition, "bool")
    return _elementwise("where", [test, *alike(then, otherwise)])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As NumPy's."""
    a, b = aligned(alike(a, b), last_axes=2)
    if not a.rank or not b.rank or not equal(a.shape[-1], b.shape[-min(b.rank, 2)]):
        raise Refusal(f"the shapes {shown(a.shape)} and {shown(b.shape)} cannot be multiplied")
    left, right = (
        a if a.rank > 1 else a.reshape(1, a.size),
        b if b.rank > 1 else b.reshape(b.size, 1),
    )
    batch = common_shape(left.shape[:-2], right.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))
    if not a.shape[-1]:
        return constant(0, a.dtype).broadcast(*shape)
    if not is_zero_with(math.prod(shape), a.shape[-1]):
        left = Tensor(ops.never_empty(left.node, left.rank - 1, 0))
        right = Tensor(ops.never_empty(right.node, right.rank - 2, 0))
    product = ops.matmul
    if a.dtype != "float32" and all(shape):
        from crosstune.frontend.operators import generic  # It loads TVM.

        product = generic.matmul
    return made(shape, a.dtype, lambda: ops.reshape(product(left.node, right.node), shape))


def clip(x: Tensor, low: Value, high: Value) -> Tensor:
    return apply("minimum", apply("maximum", x, low), high)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis %= parts[0].rank
    parts = alike(*([part for part in parts if part.shape[axis]] or parts[:1]))
    first, *others = (x.shape[:axis] + x.shape[axis + 1 :] for x in parts)
    if not all(len(x) == len(first) and all(map(equal, x, first)) for x in others):
        raise Refusal(f"its parts differ in more than axis {axis}")
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return made(shape, parts[0].dtype, lambda: ops.concat([part.node for part in parts], axis))


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(parts[0].shape)
    shape.insert(axis % (len(shape) + 1), 1)
    return concat([part.reshape(*shape) for part in parts], axis)


def along(values: Any, axis: int, rank: int) -> NDArray[Any]:
    """A vector, shaped to broadcast along one axis."""
    return np.reshape(values, [-1 if a == axis % rank else 1 for a in range(rank)])


def extreme(dtype: str, highest: bool) -> float:
    if np.dtype(dtype).kind == "f":
        return math.inf if highest else -math.inf
    return np.iinfo(dtype).max if highest else np.iinfo(dtype).min


def unless(fault: Tensor, error: str, x: Tensor) -> Tensor:
    """`x`, in a run that fails with `error` if `fault` holds anywhere."""
    found = fault.cast("int32").reduce("max", range(fault.rank), keep=False)
    if found.is_constant:
        if found.value > 0:
            raise Refusal(error)
        return x
    found = apply("maximum", found, 0) if may_be_zero(fault.size) else found
    # A look-up is what can fail. `x` is made to depend on it, or it would be dropped.
    return x * Tensor(ops.gather(ops.const([1], x.dtype), found.node, 0, error))
