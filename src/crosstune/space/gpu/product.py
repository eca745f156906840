"""Dense layers, batched products and convolutions, all seen as products of matrices.

A convolution's groups are the batch, its pixels the rows, and a window's taps and channels the
depth.
"""

from __future__ import annotations

import functools
import math

from crosstune.kernel.geometry import window_axes
from crosstune.kernel.types import Kernel, Shape
from crosstune.space.gpu.writer import CodeWriter, all_of, dot, in_fours, offset, unravel


def is_depthwise(kernel: Kernel) -> bool:
    return bool(kernel.attr("groups") == kernel.inputs[0].shape[3] == kernel.output.shape[3])


class MatrixProduct:
    """Its methods take C expressions, and give the offsets of elements."""

    def __init__(self, kernel: Kernel) -> None:
        (a, b, *_), shape = kernel.inputs, kernel.output.shape
        self._kernel, self._split = kernel, len(b.shape) - 2  # Where the batch's axes end.
        self._batch, self._rows = shape[: self._split], shape[self._split : -1]
        self.batches, self.rows = math.prod(self._batch), math.prod(self._rows)
        self.columns, self.depth = shape[-1], b.shape[-2]
        self.widths = 4 if in_fours(kernel, 0) else 1, 4 if in_fours(kernel, 1) else 1
        # Whether an operand's neighbours in memory lie along the depth.
        self.along_depth = (
            self.rows == 1 or a.strides[-1] <= a.strides[-2],
            self.columns == 1 or b.strides[-2] < b.strides[-1],
        )
        self.address_instructions = 4  # For one copy of the left operand.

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
            4 if in_fours(kernel, 0) and self._window[2] % 4 == 0 else 1,
            4 if in_fours(kernel, 1) and self.columns % 4 == 0 else 1,
        )
        self.along_depth = x.strides[3] <= x.strides[2] or x.shape[2] == 1, False
        self.address_instructions = 12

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
