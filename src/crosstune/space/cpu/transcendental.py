"""Vector forms of exp and its relatives, as minimax polynomials and ratios of them.

In float32 each is within 1e-6 of the true value: relatively for exp, sigmoid, tanh and erf, and
as a share of max(|x|, 1) for GELU. exp gives 0 below 2e-38 and infinity where float32 overflows.
All keep a NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr

# exp(r) for |r| <= ln(2) / 2, lowest power first.
_EXP = (1.0, 0.999999707, 0.499991495, 0.166676362, 0.0418979311, 0.00829031476)
# f(x) = x * P(x^2) / Q(x^2) up to a limit, past which f rounds to 1.
_ERF_LIMIT = 3.9
_ERF_P = (1.12837887, 0.310452819, 0.0669264233, 0.00839694569, 0.000300228818)
_ERF_Q = (1.0, 0.608456774, 0.162172083, 0.0243826252, 0.00211566872, 1.75661481e-05)
_TANH_LIMIT = 9.0
_TANH_P = (0.999999979, 0.133810266, 0.00349558921, 2.06090993e-05, 1.33546832e-08)
_TANH_Q = (1.0, 0.467143422, 0.0258769864, 0.000328563656, 7.77656758e-07)

_LN2_HIGH = 0.693359375  # Few enough bits that its product with the exponent is exact.
# Adding this rounds to an integer n and leaves n - 1, biased as an exponent, in the low bits.
_ROUNDER = 1.5 * 2**23 + 126


def _polynomial(b: Builder, coefficients: Sequence[float], x: Expr) -> Expr:
    total = b.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = b.fma(total, x, b.constant(coefficient))
    return b.let(total)


def _clamp(b: Builder, x: Expr, low: float, high: float) -> Expr:
    return b.minimum(b.maximum(x, b.constant(low)), b.constant(high))


def _ratio(b: Builder, x: Expr, p: Sequence[float], q: Sequence[float]) -> Expr:
    square = b.let(x * x)
    return b.let(_polynomial(b, p, square) / _polynomial(b, q, square))


def exp(b: Builder, x: Expr) -> Expr:
    """2^(n-1) * 2 exp(r): 2^n alone would overflow before the result does."""
    x = _clamp(b, x, -87.3, 89.0)
    shifted = b.let(b.fma(x, b.constant(1 / math.log(2)), b.constant(_ROUNDER)))
    n = b.let(shifted - b.constant(_ROUNDER))
    r = b.fma(n, b.constant(-_LN2_HIGH), x)
    r = b.let(b.fma(n, b.constant(_LN2_HIGH - math.log(2)), r))
    power = b.reinterpret(b.reinterpret(shifted, "uint32") << b.constant(23, "uint32"), "float32")
    return b.let(_polynomial(b, [2 * c for c in _EXP], r) * power)


def sigmoid(b: Builder, x: Expr) -> Expr:
    one = b.constant(1.0)
    return b.let(one / (one + exp(b, b.let(b.constant(-0.0) - x))))


def tanh(b: Builder, x: Expr) -> Expr:
    x = _clamp(b, x, -_TANH_LIMIT, _TANH_LIMIT)
    return _clamp(b, b.let(x * _ratio(b, x, _TANH_P, _TANH_Q)), -1.0, 1.0)


def erf(b: Builder, x: Expr) -> Expr:
    x = _clamp(b, x, -_ERF_LIMIT, _ERF_LIMIT)
    return _clamp(b, b.let(x * _ratio(b, x, _ERF_P, _ERF_Q)), -1.0, 1.0)


def gelu(b: Builder, x: Expr) -> Expr:
    """x * (1 + erf(x / sqrt 2)) / 2, with the constant factors moved into erf's coefficients."""
    limit = _ERF_LIMIT * math.sqrt(2)
    p = [c / 2**i / math.sqrt(8) for i, c in enumerate(_ERF_P)]
    q = [c / 2**i for i, c in enumerate(_ERF_Q)]
    # Bounded below, or a huge negative x would magnify the rounding error of a factor near 0.
    x = b.maximum(x, b.constant(-limit))
    inner = b.minimum(x, b.constant(limit))
    return b.let(x * b.fma(inner, _ratio(b, inner, p, q), b.constant(0.5)))


FUNCTIONS: dict[str, Callable[[Builder, Expr], Expr]] = {
    function.__name__: function for function in (exp, sigmoid, tanh, erf, gelu)
}
