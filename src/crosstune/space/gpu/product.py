"""Dense layers, batched products and convolutions, all seen as products of matrices.

A convolution's groups are the batch, its pixels the rows, and a window's taps and channels the
depth.
"""

from __future__ import annotations

import functools
import math

from crosstune.kernel.geometry import window_axes
from crosstune.kernel.types import Kernel, Operand, Shape
from crosstune.space.gpu.writer import CodeWriter, all_of, dot, in_vectors, offset, unravel


def run_length(x: Operand, axis: int, *extents: int) -> int:
    """How many elements along an axis lie side by side, at offsets that are multiples of that.

    It is a power of two up to 8, and divides the `extents` too.
    """
    others = (stride for n, stride in enumerate(x.strides) if n != axis % len(x.strides))
    return math.gcd(8, *others, *extents) if x.strides[axis] == 1 else 1


class MatrixProduct:
    """Its methods take C expressions, and give the offsets of elements."""

    def __init__(self, kernel: Kernel) -> None:
        (a, b, *_), shape = kernel.inputs, kernel.output.shape
        self._kernel, self._split = kernel, len(b.shape) - 2  # Where the batch's axes end.
        self._batch, self._rows = shape[: self._split], shape[self._split : -1]
        self.batches, self.rows = math.prod(self._batch), math.prod(self._rows)
        self.columns, self.depth = shape[-1], b.shape[-2]
        self.widths = 4 if in_vectors(kernel, 0) else 1, 4 if in_vectors(kernel, 1) else 1
        # Whether an operand's neighbours in memory lie along the depth.
        self.along_depth = (
            self.rows == 1 or a.strides[-1] <= a.strides[-2],
            self.columns == 1 or b.strides[-2] < b.strides[-1],
        )
        self.address_instructions = 4  # For one copy of the left operand.
        # Each operand's `run_length` in that direction. A run keeps within one axis of the rows.
        self.runs = (
            run_length(a, -1)
            if self.along_depth[0]
            else run_length(a, -2, self._rows[-1] * (len(self._rows) > 1)),
            run_length(b, -2 if self.along_depth[1] else -1),
        )

    @property
    def outputs(self) -> int:
        return self.batches * self.rows * self.columns

    def left(self, s: CodeWriter, batch: str, row: str, k: str) -> tuple[str, str]:
        """The offset, and the condition on which the element is not padding."""
        return self.result(batch, row, k, self._kernel.inputs[0].strides), ""

    def right(self, batch: str, k: str, column: str) -> str:
        strides = self._kernel.inputs[1].strides
        return f"{offset(batch, self._batch, strides[:-2])} + {dot((k, column), strides[-2:])}"

    def result(self, batch: str, row: str, column: str, strides: Shape) -> str:
        return " + ".join(
            [
                offset(batch, self._batch, strides[: self._split]),
                offset(row, self._rows, strides[self._split : -1]),
                dot([column], strides[-1:]),
            ]
        )


class Convolution(MatrixProduct):
    def __init__(self, kernel: Kernel) -> None:
        (x, weights, *_), shape = kernel.inputs, kernel.output.shape
        self._kernel, self._rows, self._window = kernel, shape[:3], weights.shape[:3]
        self.batches, self.rows = kernel.attr("groups"), math.prod(self._rows)
        self.columns, self.depth = shape[3] // self.batches, math.prod(self._window)
        self.widths = (
            4 if in_vectors(kernel, 0) and self._window[2] % 4 == 0 else 1,
            4 if in_vectors(kernel, 1) and self.columns % 4 == 0 else 1,
        )
        by_filter = weights.strides[:3] == Operand.dense(self._window).strides
        self.along_depth = x.strides[3] <= x.strides[2] or x.shape[2] == 1, by_filter
        self.address_instructions = 12
        self.runs = (
            run_length(x, 3, self._window[2]) if self.along_depth[0] else 1,
            math.gcd(8, weights.strides[3]) if by_filter else run_length(weights, 3, self.columns),
        )

    def left(self, s: CodeWriter, batch: str, row: str, k: str) -> tuple[str, str]:
        image, *pixel = unravel(row, self._rows)
        *taps, channel = unravel(k, self._window)
        places, inside = [], []
        for axis, output, tap in zip(window_axes(self._kernel), pixel, taps, strict=True):
            place = f"({output}) * {axis.stride} + ({tap}) * {axis.dilation} - {axis.pad}"
            places.append(s.let("unsigned", place, "place"))
            inside.append(axis.padded and f"{places[-1]} < {axis.inputs}")
        index = image, *places, f"{batch} * {self._window[2]} + {channel}"
        return dot(index, self._kernel.inputs[0].strides), all_of(*inside)

    def right(self, batch: str, k: str, column: str) -> str:
        strides = self._kernel.inputs[1].strides
        return f"{offset(k, self._window, strides[:3])} + {self._filter(batch, column, strides)}"

    def result(self, batch: str, row: str, column: str, strides: Shape) -> str:
        return f"{offset(row, self._rows, strides[:3])} + {self._filter(batch, column, strides)}"

    def _filter(self, batch: str, column: str, strides: Shape) -> str:
        return dot([f"{batch} * {self.columns} + {column}"], strides[3:])


@functools.lru_cache(maxsize=1 << 10)
def product_of(kernel: Kernel) -> MatrixProduct:
    return Convolution(kernel) if kernel.op == "conv" else MatrixProduct(kernel)
