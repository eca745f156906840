"""Relax tensors of static shape, with as much of NumPy's manner as the converters need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax, tirx

from crosstune.frontend.limits import check_size
from crosstune.kernel.types import Shape


class Tensor:
    __array_ufunc__ = None  # So that an array on the left hands the operation over.

    def __init__(self, expr: relax.Expr) -> None:
        """It adds `expr` to the function that is being built."""
        if not isinstance(expr, relax.Var | tvm.ir.GenericConst):
            expr = relax.BlockBuilder.current().emit(expr)
        sizes = getattr(getattr(expr.ty, "shape", None), "values", None)
        if sizes is None or not all(isinstance(size, tirx.IntImm) for size in sizes):
            raise ValueError("the shape of its result is not known until the model runs")
        self.shape: Shape = tuple(map(int, sizes))
        self.dtype, self.rank, self.size = str(expr.ty.dtype), len(sizes), math.prod(self.shape)
        check_size(self.shape)
        self.expr = expr if self.size else _held(np.empty(self.shape, self.dtype))

    @property
    def is_constant(self) -> bool:
        return isinstance(self.expr, tvm.ir.GenericConst)

    @property
    def value(self) -> NDArray[Any]:
        if not self.is_constant:
            raise ValueError("it needs a value that is not known until the model runs")
        return np.asarray(self.expr.value.numpy())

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
        return apply("matmul", self, other)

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
        return apply("logical_and", self, other)

    def __or__(self, other: Value) -> Tensor:
        return apply("logical_or", self, other)

    def equals(self, other: Value) -> Tensor:
        return apply("equal", self, other)

    def cast(self, dtype: str) -> Tensor:
        return self if dtype == self.dtype else Tensor(relax.op.astype(self.expr, dtype))

    def reshape(self, *shape: int) -> Tensor:
        known = math.prod(extent for extent in shape if extent != -1)
        shape = tuple(self.size // known if extent == -1 else extent for extent in shape)
        return self if shape == self.shape else Tensor(relax.op.reshape(self.expr, shape))

    def broadcast(self, *shape: int) -> Tensor:
        return self if shape == self.shape else Tensor(relax.op.broadcast_to(self.expr, shape))

    def transpose(self, *order: int) -> Tensor:
        return Tensor(relax.op.permute_dims(self.expr, order)) if self.rank > 1 else self

    def move(self, axis: int, to: int) -> Tensor:
        order = list(range(self.rank))
        order.insert(to % self.rank, order.pop(axis))
        return self.transpose(*order)

    def slice(self, axis: int, positions: range) -> Tensor:
        if positions == range(self.shape[axis]):
            return self
        if positions.step < 0 or not positions:
            return self.take(np.array(positions, np.int64), axis)
        bounds = [positions.start], [positions[-1] + 1], [positions.step]
        return Tensor(relax.op.strided_slice(self.expr, [axis % self.rank], *bounds))

    def split(self, count: int, axis: int) -> list[Tensor]:
        size = self.shape[axis] // count
        return [self.slice(axis, range(n * size, (n + 1) * size)) for n in range(count)]

    def unstack(self, axis: int) -> list[Tensor]:
        rest = [extent for a, extent in enumerate(self.shape) if a != axis % self.rank]
        return [part.reshape(*rest) for part in self.split(self.shape[axis], axis)]

    def take(self, indices: Tensor | NDArray[Any], axis: int) -> Tensor:
        """Negative indices count from the end, and one that is out of range fails the run."""
        indices = indices if isinstance(indices, Tensor) else constant(indices, "int64")
        return Tensor(relax.op.take(self.expr, indices.expr, axis % self.rank, mode="wrap"))

    def reduce(self, op: str, axes: Sequence[int], keep: bool = True) -> Tensor:
        """`op` is sum, mean, prod, max or min."""
        return Tensor(getattr(relax.op, op)(self.expr, list(axes), keep)) if axes else self

    def pad(self, axis: int, before: int, after: int, fill: Value = 0) -> Tensor:
        axis %= self.rank
        filler = (fill if isinstance(fill, Tensor) else constant(fill, self.dtype)).reshape()
        ends = [
            filler.broadcast(*self.shape[:axis], extent, *self.shape[axis + 1 :])
            for extent in (before, after)
        ]
        return concat([ends[0], self, ends[1]], axis)


Value = Tensor | NDArray[Any] | float


def _held(array: NDArray[Any]) -> relax.Expr:
    # Given an array and no type, `relax.const` narrows 64-bit values to 32 bits.
    return relax.const(tvm.runtime.tensor(array))


def constant(value: Any, dtype: str | None = None) -> Tensor:
    return Tensor(_held(np.asarray(value, dtype, order="C")))


def _alike(values: Sequence[Value]) -> list[relax.Expr]:
    dtype = next((x.dtype for x in values if isinstance(x, Tensor)), "float32")
    return [(x if isinstance(x, Tensor) else constant(x, dtype)).expr for x in values]


def apply(op: str, *operands: Value) -> Tensor:
    """A Relax operator. Numbers and arrays take the type of the first tensor."""
    return Tensor(getattr(relax.op, op)(*_alike(operands)))


def where(condition: Tensor | NDArray[Any], then: Value, otherwise: Value) -> Tensor:
    condition = condition if isinstance(condition, Tensor) else constant(condition, "bool")
    return Tensor(relax.op.where(condition.expr, *_alike([then, otherwise])))


def clip(x: Tensor, low: Value, high: Value) -> Tensor:
    return apply("minimum", apply("maximum", x, low), high)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    return parts[0] if len(parts) == 1 else Tensor(relax.op.concat(_alike(parts), axis))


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
