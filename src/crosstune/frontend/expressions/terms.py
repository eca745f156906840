"""Values over a compute's loops, and the ONNX nodes that make them."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx.helper import np_dtype_to_tensor_dtype

from crosstune.frontend.limits import check_size
from crosstune.frontend.zoo.builder import GraphBuilder
from crosstune.kernel.types import Shape


class Value(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype[Any]


# It has an axis for each loop, of extent 1 where it does not vary. An array needs no input.
Term = Value | NDArray[Any]


def _loops(term: Term) -> list[int]:
    return [loop for loop, extent in enumerate(term.shape) if extent > 1]


class Terms:
    def __init__(self) -> None:
        self.graph = GraphBuilder("kernel")

    def name(self, term: Term) -> str:
        return term.name if isinstance(term, Value) else self.graph.weight(np.asarray(term))

    def node(self, op: str, *terms: Term, dtype: Any = None, **attributes: Any) -> Value:
        """An elementwise operator. Its type is the last operand's, unless one is given."""
        check_size(shape := np.broadcast_shapes(*(term.shape for term in terms)))
        name = self.graph.node(op, *map(self.name, terms), **attributes)
        return Value(name, shape, np.dtype(dtype or terms[-1].dtype))

    def _shaped(
        self, op: str, term: Term, shape: Sequence[int], *more: Any, **settings: Any
    ) -> Value:
        name = self.graph.node(op, self.name(term), *map(self.graph.integers, more), **settings)
        return Value(name, tuple(shape), term.dtype)

    def cast(self, term: Term, dtype: str) -> Term:
        if not isinstance(term, Value):
            return term.astype(dtype)
        to = np_dtype_to_tensor_dtype(np.dtype(dtype))
        return term if term.dtype == dtype else self.node("Cast", term, dtype=dtype, to=to)

    def reshape(self, term: Term, shape: Sequence[int]) -> Term:
        if not isinstance(term, Value):
            return term.reshape(shape)
        return term if term.shape == tuple(shape) else self._shaped("Reshape", term, shape, shape)

    def expand(self, term: Term, shape: Sequence[int]) -> Term:
        check_size(shape)
        return term if term.shape == tuple(shape) else self._shaped("Expand", term, shape, shape)

    def where(self, condition: Term, then: Term, otherwise: Term) -> Term:
        if isinstance(condition, Value) or isinstance(then, Value) or isinstance(otherwise, Value):
            return self.node("Where", condition, then, otherwise)
        return np.where(condition, then, otherwise)

    def reduce(self, op: str, term: Term, extents: Shape, kept: int) -> Term:
        """Over the loops after the first `kept`."""
        term = self.expand(term, (*term.shape[:kept], *extents[kept:]))
        shape, axes = (*term.shape[:kept], *[1] * len(extents[kept:])), range(kept, len(extents))
        if op == "ReduceSum":
            return self._shaped(op, term, shape, list(axes))
        return self._shaped(op, term, shape, axes=list(axes))

    def contract(self, a: Term, b: Term, extents: Shape, kept: int) -> Term | None:
        """The sum of their product as a matrix product, where each has loops of its own."""
        a, b = (a, b) if isinstance(a, Value) else (b, a)  # Constants are packed on the right.
        left, right = set(_loops(a)), set(_loops(b))
        summed = {loop for loop in range(kept, len(extents)) if extents[loop] > 1}
        wide = right - left and (left - right or not isinstance(b, Value))
        if a.dtype != "float32" or not wide or not summed <= left & right:
            return None
        sides = [sorted(loops) for loops in (left, right, (left | right) - summed)]
        equation = "{},{}->{}".format(*("".join(string.ascii_letters[n] for n in x) for x in sides))
        flat = (self.reshape(x, [extents[n] for n in _loops(x)]) for x in (a, b))
        name = self.graph.node("Einsum", *map(self.name, flat), equation=equation)
        product = Value(name, tuple(extents[loop] for loop in sides[2]), a.dtype)
        return self.reshape(product, [n if at in sides[2] else 1 for at, n in enumerate(extents)])

    def load(self, tensor: Term, indices: Sequence[Term], rank: int) -> Term:
        """The indices are int64, and those that are arrays lie within their axes."""
        known = tuple(index for index in indices if not isinstance(index, Value))
        if not isinstance(tensor, Value) and len(known) == len(indices):
            return np.asarray(tensor[known]) if indices else tensor.reshape([1] * rank)
        loops = [loop for index in indices for loop in _loops(index)]
        shape = np.broadcast_shapes((1,) * rank, *(index.shape for index in indices))
        check_size(shape)
        if len(set(loops)) < len(loops):  # A loop runs along several axes at once.
            flat, tensor = self._flat_index(indices, tensor.shape), self._flat(tensor)
            return self.reshape(self._along(tensor, self._flat(flat), 0), shape)
        for axis, index in enumerate(indices):
            tensor = self._along(tensor, self._flat(index), axis)
        tensor = self.reshape(tensor, [shape[loop] for loop in loops])
        if loops != sorted(loops):
            order = np.argsort(loops).tolist()
            tensor = self._shaped("Transpose", tensor, [tensor.shape[n] for n in order], perm=order)
        return self.reshape(tensor, shape)

    def _flat(self, term: Term) -> Term:
        return self.reshape(term, [math.prod(term.shape)])

    def _flat_index(self, indices: Sequence[Term], extents: Shape) -> Term:
        flat: Term = np.zeros((), np.int64)
        for index, extent in zip(indices, extents, strict=True):
            if isinstance(index, Value):  # The look-up fails on one that is out of range.
                inside = self._along(np.arange(extent), self._flat(index), 0)
                index = self.reshape(inside, index.shape)
            if isinstance(flat, Value) or isinstance(index, Value):
                flat = self.node("Add", self.node("Mul", flat, np.array(extent)), index)
            else:
                flat = flat * extent + index
        return flat

    def _along(self, tensor: Term, index: Term, axis: int) -> Term:
        """Positions that step evenly become a slice, which moves no data."""
        shape = (*tensor.shape[:axis], *index.shape, *tensor.shape[axis + 1 :])
        if not isinstance(index, Value):
            first, last, steps = int(index[0]), int(index[-1]), set(np.diff(index).tolist()) or {1}
            if steps == {1} and shape == tensor.shape:
                return tensor
            if len(steps) == 1 and min(steps) > 0:
                return self._shaped("Slice", tensor, shape, [first], [last + 1], [axis], [*steps])
        name = self.graph.node("Gather", self.name(tensor), self.name(index), axis=axis)
        return Value(name, shape, tensor.dtype)
