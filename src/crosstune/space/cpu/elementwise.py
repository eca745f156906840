"""Emits elementwise programs, and the epilogue that ends in a store to the output."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from crosstune.dtypes import BYTES
from crosstune.kernel.steps import is_float
from crosstune.kernel.types import Kernel, Step
from crosstune.space.cpu import transcendental

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr

_ARITHMETIC = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor},
    **{"left_shift": operator.lshift, "right_shift": operator.rshift},
}
_INTRINSICS = {
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "roundeven",
    "power": "pow",
}


def emit_step(b: Builder, steps: Sequence[Step], number: int, args: Sequence[Expr]) -> Expr:
    """One step that is neither a load nor a reduction."""
    step = steps[number]
    op, dtype = step.op, step.dtype
    if op == "const":
        return b.constant(step.value, dtype)
    x, source_dtype = args[0], steps[step.args[0]].dtype
    if (op, dtype) == ("multiply", "float32"):
        # LLVM would fuse it with a sum here and there, and one value would then differ from itself.
        return b.let(b.intrinsic("arithmetic.fence", x * args[1]))
    if op == "multiply_add":
        return b.let(b.fma(*args))
    if op == "quantize":
        return _quantize(b, x, dtype)
    if op == "flip_sign":
        return b.let(b.reinterpret(b.reinterpret(x, "uint8") ^ b.constant(128, "uint8"), dtype))
    if op in _ARITHMETIC:
        return b.let(_ARITHMETIC[op](*args))
    if op in _INTRINSICS:
        return b.let(b.intrinsic(_INTRINSICS[op], *args))
    if op in transcendental.FUNCTIONS and dtype == "float64":
        return b.let(b.intrinsic(op, x))
    if op == "remainder":
        return b.let(b.remainder(*args))
    if op == "reinterpret":
        return b.let(b.reinterpret(x, dtype))
    if op in transcendental.FUNCTIONS:
        return transcendental.FUNCTIONS[op](b, x)
    if op == "divide":
        return b.let(x / args[1]) if is_float(dtype) else _integer_quotient(b, x, args[1], dtype)
    if op in ("maximum", "minimum"):
        result = b.maximum(*args) if op == "maximum" else b.minimum(*args)
        if not is_float(dtype) or steps[step.args[1]].op == "const":
            return result
        return b.select(b.compare("equal", args[1], args[1]), result, args[1])  # Keeps a NaN.
    if op == "negative":
        return b.let(b.constant(-0.0 if is_float(dtype) else 0, dtype) - x)
    if op == "abs":
        if is_float(dtype):
            return b.let(b.intrinsic("fabs", x))
        return b.select(x < b.constant(0, dtype), b.constant(0, dtype) - x, x)
    if op == "where":
        return b.select(b.compare("equal", x, b.constant(0, "bool")), args[2], args[1])
    if op == "cast" and dtype != "bool":
        return b.cast(x, dtype)
    if op == "cast":
        op, args = "not_equal", (x, b.constant(0, source_dtype))
    return b.select(b.compare(op, *args), b.constant(1, "bool"), b.constant(0, "bool"))


def _quantize(b: Builder, x: Expr, dtype: str) -> Expr:
    low, high = (b.constant(float(bound)) for bound in BYTES[dtype])
    shifted = b.minimum(b.select(low < x, x, low), high) + b.constant(transcendental.TO_INTEGER)
    return b.cast(b.reinterpret(shifted, "int32"), dtype)


def _integer_quotient(b: Builder, x: Expr, divisor: Expr, dtype: str) -> Expr:
    """The CPU traps on a divisor of 0, and of -1 under the lowest integer."""
    zero, one = b.constant(0, dtype), b.constant(1, dtype)
    if dtype.startswith("int"):
        flip = b.compare("equal", divisor, b.constant(-1, dtype))
        x, divisor = b.select(flip, zero - x, x), b.select(flip, one, divisor)
    return b.let(b.truncated_quotient(x, b.select(b.compare("equal", divisor, zero), one, divisor)))


def emit_steps(
    b: Builder, steps: Sequence[Step], anchor: Expr, load: Callable[[int], Expr]
) -> Expr:
    values: list[Expr] = []
    for number, step in enumerate(steps):
        if step.op == "anchor":
            values.append(b.let(anchor))
        elif step.op == "input":
            values.append(load(int(step.value)))
        else:
            values.append(emit_step(b, steps, number, [values[i] for i in step.args]))
    return values[-1] if steps else anchor


class Operands:
    """The inputs that a program reads, addressed from the corner of one tile."""

    def __init__(
        self,
        b: Builder,
        kernel: Kernel,
        steps: Sequence[Step],
        corner: Sequence[Expr],
        vector_axis: int = -1,
    ) -> None:
        self._b, self._steps, self._axis = b, steps, vector_axis
        used = [int(step.value) for step in steps if step.op == "input"]
        self.strides = {i: kernel.inputs[i].strides for i in used}
        self.pointers = {i: b.inputs[i].at(corner, self.strides[i]) for i in used}

    def apply(self, anchor: Expr, offset: Sequence[Expr], count: int) -> Expr:
        """The program's result for `count` lanes, at `offset` along the trailing axes."""

        def load(i: int) -> Expr:
            strides = self.strides[i]
            pointer = self.pointers[i].at(offset, strides[-len(offset) :])
            return self._b.load(pointer, count, strides[self._axis])

        return emit_steps(self._b, self._steps, anchor, load)


class Epilogue:
    """Finishes the vectors of one output tile and stores them."""

    def __init__(self, b: Builder, kernel: Kernel, corner: Sequence[Expr]) -> None:
        self._b, self._strides = b, kernel.output.strides
        self._operands = Operands(b, kernel, kernel.epilogue, corner)
        self._output = b.output.at(corner, self._strides)

    def store(self, value: Expr, offset: Sequence[Expr], count: int) -> None:
        result = self._operands.apply(value, offset, count)
        to = self._output.at(offset, self._strides[-len(offset) :])
        self._b.store(to, result, count, self._strides[-1])

    def prefetch(self, offset: Sequence[Expr]) -> None:
        """Asks for the lines that `store` will need: the output's, and any residual's."""
        operands = self._operands
        streams = [(operands.pointers[i], s) for i, s in operands.strides.items() if all(s[-2:])]
        for pointer, strides in (*streams, (self._output, self._strides)):
            self._b.prefetch(pointer.at(offset, strides[-len(offset) :]), level=1)
