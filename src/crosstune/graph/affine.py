"""A tensor as clip(base * scale + shift, low, high), where all but the base are constants.

Between two integer layers lie a scale, a bias, an activation and another scale. In this form they
gather into one multiply-add.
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

    @property
    def is_clipped(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    @property
    def is_uniform(self) -> bool:
        return all(np.size(x) == 1 for x in (self.scale, self.shift, self.low, self.high))

    def times(self, factor: Constant) -> Affine:
        if np.all(factor > 0):
            parts = self.scale, self.shift, self.low, self.high
            return Affine(self.base, *(x * factor for x in parts))
        form = self.unclipped()
        return Affine(form.base, form.scale * factor, form.shift * factor)

    def plus(self, term: Constant) -> Affine:
        return Affine(self.base, self.scale, self.shift + term, self.low + term, self.high + term)

    def clipped(self, low: Constant, high: Constant) -> Affine:
        return replace(self, low=np.clip(self.low, low, high), high=np.clip(self.high, low, high))

    def unclipped(self) -> Affine:
        """The same values."""
        return Affine(self.node()) if self.is_clipped else self

    def added_to(self, other: Affine) -> Affine:
        inner, outer = self.unclipped(), other.unclipped()
        if not np.all(np.abs(outer.scale) > 1e-20):
            outer = Affine(outer.node())
        base = multiply_add(inner.base, inner.scale / outer.scale, outer.base)
        return Affine(base, outer.scale, inner.shift + outer.shift)

    def node(self) -> Node:
        """In float32."""
        plain = self.base.dtype == "float32" and np.all(self.scale == 1) and not np.any(self.shift)
        result = self.base if plain else multiply_add(self.base, self.scale, self.shift)
        for op, bound in (("maximum", self.low), ("minimum", self.high)):
            if np.isfinite(bound).any():
                bound = np.min(bound) if np.all(bound == np.min(bound)) else bound
                result = ops.elementwise(op, result, ops.const(bound, "float32"))
        return result

    def quantized(self, dtype: str) -> Node:
        """Rounded to an 8-bit type, whose own range may do the clipping."""
        low, high = BYTES[dtype]
        form = replace(
            self,
            low=-np.inf if np.all(self.low < low + 0.5) else self.low,
            high=np.inf if np.all(self.high > high - 0.5) else self.high,
        )
        if is_all(form.scale, 1) and is_all(form.shift, 0):
            if form.base.dtype == dtype and not form.is_clipped:
                return form.base
            form = replace(form, scale=1.0, shift=0.0)
        return ops.elementwise("quantize", form.node(), dtype=dtype)
