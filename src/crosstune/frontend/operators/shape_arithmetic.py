"""Arithmetic on shapes that vary, done on their formulas so that a `Reshape` can read them.

Its tensors hold arrays of Python's ints and of sizes. What is not covered here is left to the
operator's own converter, and is then computed as the model runs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from crosstune import sizes
from crosstune.arrays import Array
from crosstune.frontend.operators.call import Call
from crosstune.frontend.operators.tensor import Tensor, constant, of_sizes
from crosstune.graph import ops
from crosstune.sizes import Undecided, is_variable, larger, largest, smaller, smallest

_MOST_ELEMENTS = 64
_EXACT_IN_FLOAT32, _FINEST_FACTOR = 1 << 24, 1 << 10
_MOVES = frozenset({"Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"})
_MOVES |= {"Transpose", "Unsqueeze", "Flatten", "Expand"}


class _Ratio(NamedTuple):
    """A float, such as a size times a scale."""

    above: Any
    below: int


def _ratio(x: Any) -> _Ratio:
    if isinstance(x, _Ratio):
        return x
    if is_variable(x):
        return _Ratio(x, 1)
    if not np.isfinite(x) or Fraction(x).denominator > _FINEST_FACTOR:  # Its product would round.
        raise Undecided
    return _Ratio(*Fraction(x).as_integer_ratio())


def _floats(op: str, *values: Any) -> _Ratio:
    """Only a last division may round, which moves no result across a whole number."""
    (a, b), (c, d), *_ = *map(_ratio, values), (1, 1)
    if op in ("Floor", "Ceil"):
        return _Ratio(a // b if op == "Floor" else -(-a // b), 1)
    if b & (b - 1) or d & (d - 1) or (op == "Div" and (is_variable(c) or c <= 0)):
        raise Undecided
    by_op = {"Add": (a * d + c * b, b * d), "Sub": (a * d - c * b, b * d), "Mul": (a * c, b * d)}
    result = by_op.get(op, (a * d, b * c))
    if max(largest(result[0]), -smallest(result[0])) > _EXACT_IN_FLOAT32:
        raise Undecided
    return _Ratio(*result)


def _truncated(a: Any, b: Any) -> Any:
    if not b > 0:
        raise Undecided
    return a // b if smallest(a) >= 0 else larger(a, 0) // b - larger(-a, 0) // b


def _modulo(a: Any, b: Any) -> Any:
    if not b > 0:
        raise Undecided
    return a % b


def _is_equal(a: Any, b: Any) -> bool:
    return bool(a == b) or not (a - b > 0 or a - b < 0)


def _gap(compare: Callable[[Any, int], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: compare(a - b, 0)


_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg},
    **{"Div": _truncated, "Mod": _modulo, "Abs": lambda x: larger(x, -x)},
    **{"Equal": _is_equal, "Less": _gap(operator.lt), "LessOrEqual": _gap(operator.le)},
    **{"Greater": _gap(operator.gt), "GreaterOrEqual": _gap(operator.ge)},
    "Min": lambda *values: functools.reduce(smaller, values),
    "Max": lambda *values: functools.reduce(larger, values),
    "Where": lambda test, a, b: a if test else b,
}


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    arrays = np.broadcast_arrays(*(x.astype(object) for x in arrays))
    result = np.empty(arrays[0].shape, object)
    for place in np.ndindex(result.shape):
        result[place] = function(*(x[place] for x in arrays))
    return result


def folded(c: Call) -> list[Tensor] | None:
    """Its results, if it is such arithmetic."""
    op, tensors = c.node.op_type, c.tensors
    if all(x.formulas is None for x in tensors) or not all(
        x.formulas is not None or (x.is_constant and x.size <= _MOST_ELEMENTS) for x in tensors
    ):
        return None
    try:
        return _moved(c) if op in _MOVES else _computed(c)
    except Undecided:
        return None


def _held(x: Tensor) -> Array:
    return x.value if x.formulas is None else x.formulas


def whole_number(x: Tensor) -> Any:
    """Its one element, which may be a float."""
    above, below = _ratio(_held(x).item())
    if below != 1:
        raise Undecided
    return above


def _moved(c: Call) -> list[Tensor] | None:
    """The operator itself moves the elements' numbers."""
    moving = c.tensors if c.node.op_type == "Concat" else [c[0]]
    if any(x.formulas is not None for x in c.tensors[len(moving) :]):
        return None
    elements = np.concatenate([_held(x).astype(object).ravel() for x in moving])
    ends = np.cumsum([x.size for x in moving])
    numbers = [
        constant(np.arange(end - x.size, end).reshape(x.shape))
        for x, end in zip(moving, ends, strict=True)
    ]
    results = c.convert(Call(c.node, [*numbers, *c.inputs[len(moving) :]], c.opset, c.convert))
    return [_tensor(_each(elements.__getitem__, x.value), c[0].dtype) for x in results]


def _computed(c: Call) -> list[Tensor] | None:
    op, values, like = c.node.op_type, list(map(_held, c.tensors)), c.tensors[-1]
    if op in ("Cast", "CastLike"):
        to = tensor_dtype_to_np_dtype(c.attr("to")).name if op == "Cast" else like.dtype
        if to not in ("int32", "int64", "float32") or c[0].formulas is None:
            return None
        convert = _ratio if to == "float32" else lambda x: _truncated(*_ratio(x))
        return [_tensor(_each(convert, values[0]), to)]
    if op == "ReduceProd" and c[0].rank == 1 and not c[0].is_float:
        product = np.full([1] * c.attr("keepdims", 1), None)
        product[...] = functools.reduce(operator.mul, values[0])
        return [_tensor(product, c[0].dtype)]
    if like.is_float and op in ("Add", "Sub", "Mul", "Div", "Floor", "Ceil"):
        return [_tensor(_each(functools.partial(_floats, op), *values), like.dtype)]
    if like.is_float or op not in _OF_INTEGERS or c.attr("fmod"):
        return None
    is_test = op.startswith(("Equal", "Less", "Greater"))
    return [_tensor(_each(_OF_INTEGERS[op], *values), "bool" if is_test else like.dtype)]


def _tensor(values: Array, dtype: str) -> Tensor:
    if dtype != "float32":
        return of_sizes(values, dtype)
    if sizes.is_fixed([x.above if isinstance(x, _Ratio) else x for x in values.flat]):
        return constant(_each(lambda x: x[0] / x[1] if isinstance(x, _Ratio) else x, values), dtype)

    def node(x: Any) -> Any:
        above, below = x if isinstance(x, _Ratio) else (x, 1)
        whole = ops.reshape(ops.const(above, dtype), [1])
        return whole if below == 1 else ops.elementwise("divide", whole, below)

    return Tensor(ops.reshape(ops.concat(list(map(node, values.flat)), 0), values.shape), values)
