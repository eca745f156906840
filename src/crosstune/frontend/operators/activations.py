"""Activations and other functions of one value. Each keeps its relative accuracy near zero."""

from __future__ import annotations

import math

from crosstune.frontend.operators.arithmetic import step
from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.tensor import Tensor, apply, clip, where
from crosstune.frontend.refusal import Refusal


def _with_sign_of(x: Tensor, size: Tensor) -> Tensor:
    return where(x < 0, -size, size)


def _asin(c: Call) -> Tensor:
    x = c[0]
    return apply("atan", x / apply("sqrt", (1 - x) * (x + 1)))


def _sinh(c: Call) -> Tensor:
    """2 sinh(x / 2) cosh(x / 2), in which nothing overflows before the result does."""
    less_one = apply("expm1", apply("abs", c[0]) * 0.5)
    inverse = apply("divide", 1, less_one + 1)
    return _with_sign_of(c[0], less_one * (inverse * 0.5 + 0.5) * (less_one + inverse + 1))


def _cosh(c: Call) -> Tensor:
    root = apply("exp", apply("abs", c[0]) * 0.5)
    return root * 0.5 * root + apply("divide", 0.5, root * root)


def _log_of_twice(x: Tensor, near: Tensor) -> Tensor:
    """ln(1 + near), which for a huge x is ln 2x. There x * x would overflow."""
    huge = x > 2**24
    return apply("log1p", where(huge, x, near)) + where(huge, math.log(2), 0.0)


def _asinh(c: Call) -> Tensor:
    x = apply("abs", c[0])
    return _with_sign_of(c[0], _log_of_twice(x, x + x * x / (apply("sqrt", x * x + 1) + 1)))


def _acosh(c: Call) -> Tensor:
    x = c[0]
    return _log_of_twice(x, x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1))


def _atanh(c: Call) -> Tensor:
    x = apply("abs", c[0])
    return _with_sign_of(c[0], apply("log1p", x * 2 / (1 - x)) * 0.5)


def _erf(c: Call) -> Tensor:
    return apply("erf", c[0] if c[0].is_float else c[0].cast("float32")).cast(c[0].dtype)


def _elu(x: Tensor, alpha: float) -> Tensor:
    return where(x < 0, apply("expm1", x) * alpha, x)


def _softplus(x: Tensor) -> Tensor:
    return apply("maximum", x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


def _shrink(c: Call) -> Tensor:
    x, bias, limit = c[0], c.attr("bias", 0.0), c.attr("lambd", 0.5)
    x = x if x.is_float else x.cast("float64")
    return where(x > limit, x - bias, where(x < -limit, x + bias, 0)).cast(c[0].dtype)


def _tanh_gelu(x: Tensor) -> Tensor:
    scale = math.sqrt(2 / math.pi)
    return x * 0.5 * (apply("tanh", x * (x * x * (0.044715 * scale) + scale)) + 1)


def _gelu(c: Call) -> Tensor:
    if (form := c.attr("approximate", "none")) not in ("none", "tanh"):
        raise Refusal(f"it has no form called {form}")
    return _tanh_gelu(c[0]) if form == "tanh" else apply("gelu", c[0])


_STEPS = "Atan Cos Exp Expm1 Log Log1p Sigmoid Sin Sqrt Tanh"

CONVERTERS: dict[str, Converter] = {
    **{operator: step(operator.lower()) for operator in _STEPS.split()},
    "Acos": lambda c: apply("atan", apply("sqrt", (1 - c[0]) / (c[0] + 1))) * 2,
    "Acosh": _acosh,
    "Asin": _asin,
    "Asinh": _asinh,
    "Atanh": _atanh,
    "Cosh": _cosh,
    "Elu": lambda c: _elu(c[0], c.attr("alpha", 1.0)),
    "Erf": _erf,
    "Gelu": _gelu,
    "HardSigmoid": lambda c: clip(c[0] * c.attr("alpha", 0.2) + c.attr("beta", 0.5), 0, 1),
    "HardSwish": lambda c: c[0] * (clip(c[0] + 3, 0, 6) / 6),
    "LeakyRelu": lambda c: where(c[0] < 0, c[0] * c.attr("alpha", 0.01), c[0]),
    "Mish": lambda c: c[0] * apply("tanh", _softplus(c[0])),
    "PRelu": lambda c: where(c[0] < 0, c[0] * c[1], c[0]),
    "Relu": lambda c: apply("maximum", c[0], 0),
    "Selu": lambda c: _elu(c[0], c.attr("alpha", 1.6732632)) * c.attr("gamma", 1.050701),
    "Shrink": _shrink,
    "Sinh": _sinh,
    "Softplus": lambda c: _softplus(c[0]),
    "Softsign": lambda c: c[0] / (apply("abs", c[0]) + 1),
    "Tan": lambda c: apply("sin", c[0]) / apply("cos", c[0]),
    "ThresholdedRelu": lambda c: where(c[0] > c.attr("alpha", 1.0), c[0], 0),
    "com.microsoft.BiasGelu": lambda c: apply("gelu", c[0] + c[1]),
    "com.microsoft.FastGelu": lambda c: _tanh_gelu(c[0] + c[1] if c.optional(1) else c[0]),
    "com.microsoft.Gelu": step("gelu"),
    "com.microsoft.QuickGelu": lambda c: c[0] * apply("sigmoid", c[0] * c.attr("alpha", 1.702)),
}
