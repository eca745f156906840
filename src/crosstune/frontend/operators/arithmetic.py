"""Elementwise operators, in terms that fuse into a neighbouring kernel."""

from __future__ import annotations

import functools
import math

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype
from tvm import relax, topi

from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.tensor import Tensor, apply, constant, extreme, where


def _clip(c: Call) -> Tensor:
    """TVM lowers it straight to loops, which no epilogue could recognise."""
    x = c[0]
    for op, name, number in (("maximum", "min", 1), ("minimum", "max", 2)):
        bound = c.optional(number) or constant(c.attr(name, math.nan), "float32")
        if not bound.is_constant:
            x = where(bound.equals(bound), apply(op, x, bound), x)
        elif not math.isnan(value := bound.value.item()):
            x = x if value == extreme(x.dtype, op == "minimum") else apply(op, x, value)
    return x


def _of_all(op: str) -> Converter:
    return lambda c: functools.reduce(functools.partial(apply, op), c.tensors)


def _power(c: Call) -> Tensor:
    x, exponent = c[0], c[1]
    if x.dtype == "float32" or exponent.dtype == "float32":
        return apply("power", x.cast("float32"), exponent.cast("float32")).cast(x.dtype)
    # By squaring, which is exact. With more than six bits, only 0, 1 and -1 do not overflow.
    result = constant(1, x.dtype)
    rest = apply("abs", exponent.cast("int64"))
    rest = where(rest < 64, rest, rest - (rest - 62) / 2 * 2)
    for _ in range(6):
        odd, rest = rest - rest / 2 * 2 > 0, rest / 2
        result, x = where(odd, result * x, result), x * x
    return where((exponent.cast("int64") < 0) & (apply("abs", c[0]) > 1), 0, result)


def _log1p(c: Call) -> Tensor:
    """The rounding of 1 + x cancels in the quotient."""
    x, rounded = c[0], c[0] + 1
    corrected = apply("log", rounded) * (x / (rounded - 1))
    return where(rounded.equals(1) | x.equals(math.inf), x, corrected)


def _expm1(c: Call) -> Tensor:
    x, series = c[0], constant(1, c[0].dtype)
    for n in range(8, 1, -1):
        series = series * x * (1 / n) + 1
    return where(apply("abs", x) < 0.5, series * x, apply("exp", x) - 1)


def _softplus(c: Call) -> Tensor:
    return apply("maximum", c[0], 0) + c.onnx("Log1p", apply("exp", -apply("abs", c[0])))


def _sign(c: Call) -> Tensor:
    negative = -1 if np.dtype(c[0].dtype).kind != "u" else 0
    return where(c[0] > 0, 1, where(c[0] < 0, negative, c[0]))


def _is_infinite(c: Call) -> Tensor:
    """Nothing equals a NaN, so that stands for a sign that is not asked for."""
    signs = {"detect_positive": math.inf, "detect_negative": -math.inf}
    above, below = (c[0].equals(x if c.attr(name, 1) else math.nan) for name, x in signs.items())
    return above | below


def _remainder(c: Call) -> Tensor | None:
    if c.attr("fmod") or c[0].dtype != "float32":
        return None
    rest, divisor = apply("mod", c[0], c[1]), c[1]
    return where(((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0)), rest + divisor, rest)


def _bit_shift(c: Call) -> Tensor:
    """The CPU would wrap a count that is out of range."""
    x, count, left = c[0], c[1], c.attr("direction") == "LEFT"
    fits = (count >= 0) & (count < 8 * np.dtype(x.dtype).itemsize)
    shifted = apply("left_shift" if left else "right_shift", x, where(fits, count, 0))
    sign = 0 if left or np.dtype(x.dtype).kind == "u" else -(x < 0).cast(x.dtype)
    return where(fits, shifted, sign)


def _bit_cast(c: Call) -> Tensor:
    dtype = tensor_dtype_to_np_dtype(c.attr("to"))
    if dtype.itemsize != np.dtype(c[0].dtype).itemsize:
        raise ValueError(f"{c[0].dtype} and {dtype} differ in size")
    x = c[0].cast("uint8") if c[0].dtype == "bool" else c[0]
    if dtype.kind == "b" or x.dtype == dtype:
        return x.cast(dtype.name)
    return Tensor(relax.BlockBuilder.current().emit_te(topi.reinterpret, x.expr, dtype.name))


def _dropout(c: Call) -> list[Tensor]:
    if c.number("", 2) and c.number("ratio", 1, 0.5):
        raise ValueError("in training mode its result is random")
    return [c[0], constant(True).broadcast(*c[0].shape)]


CONVERTERS: dict[str, Converter] = {
    "BitCast": _bit_cast,
    "BitShift": _bit_shift,
    "CastLike": lambda c: c[0].cast(c[1].dtype),
    "Clip": _clip,
    "Dropout": _dropout,
    "Expm1": _expm1,
    "IsInf": _is_infinite,
    "Log1p": _log1p,
    "Max": _of_all("maximum"),
    "Mean": lambda c: functools.reduce(Tensor.__add__, c.tensors) / len(c.tensors),
    "Min": _of_all("minimum"),
    "Mod": _remainder,
    "PRelu": lambda c: where(c[0] < 0, c[0] * c[1], c[0]),
    "Pow": _power,
    "Sign": _sign,
    "Softplus": _softplus,
    "Sum": _of_all("add"),
}
