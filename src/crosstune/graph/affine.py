"""A tensor as clip((base - zero) * scale + shift, low, high). All but the base are constants.

Between two integer layers lie a scale, a bias, an activation and another scale. In this form they
gather into one multiply-add.

That multiply-add turns the zero point into a tiny number, and not into 0. Rounding to bytes hides
the difference, but a mask such as `x != 0` does not. So where the floats are wanted, the zero point
is taken off first, which is exact.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crosstune.dtypes import BYTES
from crosstune.graph import ops
from crosstune.graph.nodes import Node

Constant = Any  # A number or an array, in float64, that broadcasts to the base.


def multiply_add(x: Node, scale: Node | Constant, shift: Node | Constant) -> Node:
    args = (y if isinstance(y, Node) else ops.const(y, "float32") for y in (scale, shift))
    return ops.elementwise("multiply_add", x, *args, dtype="float32")


def is_all(value: Constant, number: float) -> bool:
    return bool(np.allclose(value, number, rtol=1e-6, atol=1e-5 * (number == 0)))


@dataclass(frozen=True)
class Affine:
    base: Node  # Of any type.
    scale: Constant = 1.0
    shift: Constant = 0.0
    low: Constant = -np.inf
    high: Constant = np.inf
    zero: Constant = 0.0  # A whole number.

    @property
    def is_clipped(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    @property
    def is_uniform(self) -> bool:
        return all(np.size(x) == 1 for x in self._constants)

    @property
    def _constants(self) -> tuple[Constant, ...]:
        return self.scale, self.shift, self.low, self.high, self.zero

    def of(self, base: Node) -> Affine:
        """Returns this form, which has to be uniform, on a base of another shape."""
        return Affine(base, *(np.ravel(x)[0] for x in self._constants))

    def times(self, factor: Constant) -> Affine:
        if np.all(factor > 0):
            parts = self.scale, self.shift, self.low, self.high
            scale, shift, low, high = (x * factor for x in parts)
            return replace(self, scale=scale, shift=shift, low=low, high=high)
        form = self.unclipped()
        return replace(form, scale=form.scale * factor, shift=form.shift * factor)

    def plus(self, term: Constant) -> Affine:
        return replace(self, shift=self.shift + term, low=self.low + term, high=self.high + term)

    def folded(self) -> Affine:
        """Returns nearly the same values, with the zero point as part of the shift."""
        return replace(self, shift=self.shift - self.zero * self.scale, zero=0.0)

    def clipped(self, low: Constant, high: Constant) -> Affine:
        return replace(self, low=np.clip(self.low, low, high), high=np.clip(self.high, low, high))

    def unclipped(self) -> Affine:
        """The same values."""
        return Affine(self.node()) if self.is_clipped else self

    def added_to(self, other: Affine) -> Affine:
        """Returns the sum. It folds both zero points."""
        inner, outer = self.unclipped().folded(), other.unclipped().folded()
        if not np.all(np.abs(outer.scale) > 1e-20):
            outer = Affine(outer.node())
        base = multiply_add(inner.base, inner.scale / outer.scale, outer.base)
        return Affine(base, outer.scale, inner.shift + outer.shift)

    def node(self) -> Node:
        """In float32."""
        result = (self.folded() if np.all(self.shift) else self)._unclipped_node()
        for op, bound in (("maximum", self.low), ("minimum", self.high)):
            if np.isfinite(bound).any():
                bound = np.min(bound) if np.all(bound == np.min(bound)) else bound
                result = ops.elementwise(op, result, ops.const(bound, "float32"))
        return result

    def _unclipped_node(self) -> Node:
        base, is_shifted = self.base, np.any(self.shift)
        if np.any(self.zero) and base.dtype == "int32":
            whole = np.asarray(self.zero).astype(np.int64)
            base = ops.elementwise("subtract", base, ops.const(whole, "int32"))
        elif np.any(self.zero):
            scale, zero = (ops.const(x, "float32") for x in (self.scale, self.zero))
            base = ops.elementwise("dequantize_linear", base, scale, zero, dtype="float32")
            return multiply_add(base, 1, self.shift) if is_shifted else base
        is_plain = base.dtype == "float32" and np.all(self.scale == 1) and not is_shifted
        return base if is_plain else multiply_add(base, self.scale, self.shift)

    def quantized(self, dtype: str) -> Node:
        """Rounded to an 8-bit type, whose own range may do the clipping."""
        low, high = BYTES[dtype]
        form = replace(
            self.folded(),
            low=-np.inf if np.all(self.low < low + 0.5) else self.low,
            high=np.inf if np.all(self.high > high - 0.5) else self.high,
        )
        if is_all(form.scale, 1) and is_all(form.shift, 0):
            if form.base.dtype == dtype and not form.is_clipped:
                return form.base
            form = replace(form, scale=1.0, shift=0.0)
        return ops.elementwise("quantize", form.node(), dtype=dtype)
