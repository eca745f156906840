"""Arithmetic, comparisons, logic and casts. On integers each is exact, or fails."""

from __future__ import annotations

import functools
import math

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.tensor import (
    Tensor,
    alike,
    apply,
    common_shape,
    constant,
    extreme,
    floats,
    unless,
    where,
)
from crosstune.frontend.refusal import Refusal
from crosstune.graph import ops

_BY_ZERO = "an integer is divided by zero"


def step(op: str) -> Converter:
    """For an operator that is one elementwise step."""
    return lambda c: apply(op, *c.tensors)


def _of_all(op: str) -> Converter:
    return lambda c: functools.reduce(functools.partial(apply, op), c.tensors)


def _clip(c: Call) -> Tensor:
    """An absent bound is the type's last finite value, and a NaN is no bound."""
    x = c[0]
    limits = np.finfo(x.dtype) if x.is_float else np.iinfo(x.dtype)
    for op, name, number, last in (
        ("maximum", "min", 1, limits.min),
        ("minimum", "max", 2, limits.max),
    ):
        bound = c.optional(number) or constant(c.attr(name, last), x.dtype)
        if not bound.is_constant:
            x = where(bound.equals(bound), apply(op, x, bound), x)
        elif not math.isnan(value := bound.value.item()):
            x = x if value == extreme(x.dtype, op == "minimum") else apply(op, x, value)
    return x


def _divisor(c: Call) -> Tensor:
    x = alike(c[0], c[1])[1]
    return x if x.is_float else unless(x.equals(0), _BY_ZERO, x)


def _modulo(c: Call) -> Tensor:
    x, divisor = c[0], _divisor(c)
    rest = apply("remainder", x, divisor) if x.is_float else x - x / divisor * divisor
    if c.attr("fmod"):
        return rest
    return where(((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0)), rest + divisor, rest)


def _power(c: Call) -> Tensor:
    x, exponent = c[0], c[1]
    if x.is_float and exponent.node.scalar in (1, 2, 3, 4):
        product = functools.reduce(Tensor.__mul__, [x] * int(exponent.value.item()))
        return product.broadcast(*common_shape(x.shape, exponent.shape))
    if x.is_float:
        return apply("power", x, exponent.cast(x.dtype))
    if not exponent.is_float:
        return _integer_power(x, exponent.cast("int64"))
    whole = apply("floor", exponent).equals(exponent) & (apply("abs", exponent) < 2**62)
    exact = _integer_power(x, where(whole, exponent, 0).cast("int64"))
    if whole.is_constant and whole.value.all():
        return exact
    return where(
        whole,
        exact,
        _converted(apply("power", x.cast("float64"), exponent.cast("float64")), x.dtype),
    )


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    """By squaring. With more than six bits in the exponent, only 0, 1 and -1 do not overflow."""
    result, square, rest = constant(1, x.dtype), x, apply("abs", exponent)
    rest = where(rest < 64, rest, apply("bitwise_and", rest, 1) + 62)
    for bit in range(int(rest.value.max(initial=1)).bit_length() if rest.is_constant else 6):
        odd = apply("bitwise_and", rest, 1 << bit) > 0
        result, square = where(odd, result * square, result), square * square
    if exponent.is_constant and (exponent.value >= 0).all():
        return result
    result = where((exponent < 0) & (apply("abs", x) > 1), 0, result)
    return unless((exponent < 0) & x.equals(0), _BY_ZERO, result)


def _sign(c: Call) -> Tensor:
    negative = -1 if np.dtype(c[0].dtype).kind != "u" else 0
    return where(c[0] > 0, 1, where(c[0] < 0, negative, c[0]))


def _is_infinite(c: Call) -> Tensor:
    """Nothing equals a NaN, so that stands for a sign that is not asked for."""
    signs = {"detect_positive": math.inf, "detect_negative": -math.inf}
    above, below = (c[0].equals(x if c.attr(name, 1) else math.nan) for name, x in signs.items())
    return above | below


def _bit_shift(c: Call) -> Tensor:
    """The CPU would wrap a count that is out of range."""
    x, count, left = c[0], c[1], c.attr("direction") == "LEFT"
    fits = (count >= 0) & (count < 8 * np.dtype(x.dtype).itemsize)
    shifted = apply("left_shift" if left else "right_shift", x, where(fits, count, 0))
    if fits.is_constant and fits.value.all():
        return shifted
    sign = 0 if left or np.dtype(x.dtype).kind == "u" else -(x < 0).cast(x.dtype)
    return where(fits, shifted, sign)


def _converted(x: Tensor, dtype: str) -> Tensor:
    """The standard leaves open what becomes of a float that an integer type cannot hold.

    Here infinities and NaN become 0, and the narrow types wrap around, as in C on x86.
    """
    if x.is_float and np.dtype(dtype).kind in "iu":
        wide = {1: "int32", 2: "int32", 4: "int64"}.get(np.dtype(dtype).itemsize, dtype)
        x = where(apply("abs", x) < math.inf, x, 0).cast(wide)
    return x.cast(dtype)


def _bit_cast(c: Call) -> Tensor:
    x, dtype = c[0], tensor_dtype_to_np_dtype(c.attr("to"))
    if dtype.itemsize != np.dtype(x.dtype).itemsize:
        raise Refusal(f"{x.dtype} and {dtype} differ in size")
    if x.is_float == (dtype.kind == "f"):
        return x.cast(dtype.name)
    return Tensor(ops.elementwise("reinterpret", x.node, dtype=dtype.name))


def _dropout(c: Call) -> list[Tensor]:
    if c.number("", 2) and c.number("ratio", 1, 0.5):
        raise Refusal("in training mode its result is random")
    return [c[0], constant(True, "bool" if c.opset >= 10 else c[0].dtype).broadcast(*c[0].shape)]


_STEPS = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Neg": "negative", "Abs": "abs"},
    **{"Floor": "floor", "Ceil": "ceil", "Round": "round"},
    **{"Equal": "equal", "Less": "less", "LessOrEqual": "less_equal"},
    **{"And": "minimum", "Or": "maximum", "Xor": "not_equal"},
    **{"BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor"},
}

CONVERTERS: dict[str, Converter] = {
    **{operator: step(op) for operator, op in _STEPS.items()},
    "BitCast": _bit_cast,
    "BitShift": _bit_shift,
    "BitwiseNot": lambda c: apply("bitwise_xor", c[0], ~np.zeros((), c[0].dtype)),
    "Cast": lambda c: _converted(c[0], tensor_dtype_to_np_dtype(c.attr("to")).name),
    "CastLike": lambda c: _converted(c[0], c[1].dtype),
    "Clip": _clip,
    "Div": lambda c: c[0] / _divisor(c),
    "Dropout": _dropout,
    "Greater": lambda c: c[0] > c[1],
    "GreaterOrEqual": lambda c: c[0] >= c[1],
    "IsInf": _is_infinite,
    "IsNaN": lambda c: apply("not_equal", c[0], c[0]),
    "Max": _of_all("maximum"),
    "Mean": lambda c: functools.reduce(Tensor.__add__, c.tensors) / len(c.tensors),
    "Min": _of_all("minimum"),
    "Mod": _modulo,
    "Not": lambda c: c[0].equals(0),
    "Pow": _power,
    "Reciprocal": lambda c: apply("divide", 1, floats(c[0])),
    "Sign": _sign,
    "Sum": _of_all("add"),
    "Where": lambda c: where(c[0], c[1], c[2]),
}
