"""A kernel as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from crosstune.dtypes import BYTES, HALVES, itemsize
from crosstune.keys import key_of

Shape = tuple[int, ...]
Attribute = int | float | str | Shape


@dataclass(frozen=True)
class Operand:
    """A tensor as a kernel sees it. Strides count elements; a stride of 0 broadcasts."""

    shape: Shape
    strides: Shape
    dtype: str = "float32"
    constant: bool = False

    ORIGINAL_FIELDS: ClassVar[int] = 4

    @classmethod
    def dense(cls, shape: Shape, dtype: str = "float32", constant: bool = False) -> Operand:
        strides, step = [], 1
        for extent in reversed(shape):
            strides.append(step if extent > 1 else 0)
            step *= extent
        return cls(shape, tuple(reversed(strides)), dtype, constant)

    @property
    def span(self) -> int:
        """Elements from the first that is read to the last."""
        return 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))


class Step(NamedTuple):
    """One line of an elementwise program, whose result is that of its last line.

    `args` number earlier lines. The leaves are `anchor` (the anchor operator's result),
    `input` (the kernel's input number `value`) and `const` (`value` itself).
    """

    op: str
    args: tuple[int, ...] = ()
    value: int | float = 0
    dtype: str = "float32"


@dataclass(frozen=True)
class Kernel:
    """An anchor operator and what is fused into it. It holds no names and no weights."""

    op: str
    inputs: tuple[Operand, ...]
    output: Operand
    attrs: tuple[tuple[str, Attribute], ...] = ()
    epilogue: tuple[Step, ...] = ()
    # What follows the first of two fused anchors: attention's scores, or a 1x1 convolution.
    prologue: tuple[Step, ...] = ()
    flops: int = 0

    ORIGINAL_FIELDS: ClassVar[int] = 7

    def attr(self, name: str) -> Any:
        return dict(self.attrs)[name]

    @cached_property
    def precision(self) -> str:
        """That of the factors of its products. Sums are float32, or int32 for int8."""
        return str(dict(self.attrs).get("precision", "float32"))

    @property
    def zero_point(self) -> int:
        """Of a window's 8-bit input."""
        return int(dict(self.attrs).get("zero_point", 0))  # type: ignore[arg-type]

    @cached_property
    def key(self) -> str:
        return key_of(self)


def operand_bytes(kernel: Kernel, constant: bool) -> int:
    """Bytes of the weights, or else of the activations and the output. Indices count as four."""
    operands = [x for x in (*kernel.inputs, kernel.output) if x.constant == constant]
    return sum(
        (itemsize(x.dtype) if x.dtype in (*HALVES, *BYTES) else 4)
        * math.prod(n for n, stride in zip(x.shape, x.strides, strict=True) if stride)
        for x in operands
    )
