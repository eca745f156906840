"""Makes one row of a dense layer's input ready for its instructions.

For integer ones, a row is a record for each block: its rounded values, their scale, the word that
the block's sums start from, and for weights with zero points the values' total. That word takes off
what the weights add by being unsigned.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from crosstune.kernel.blocks import Format
from crosstune.kernel.decoding import SMALLEST_PEAK
from crosstune.kernel.types import Kernel
from crosstune.space.cpu.decoding.weights import zero_point
from crosstune.space.cpu.tile import Columns
from crosstune.space.cpu.transcendental import TO_INTEGER

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr, Pointer

SCALE, START, TOTAL = range(3)  # Their places in a record, after the values.


def record_words(form: Format) -> int:
    return form.steps + (2 + form.zeros) * form.is_integer


def _vectors(b: Builder, count: int, at_once: int) -> Iterator[tuple[int, Expr, int]]:
    """Loops along a row, and yields each vector's slot, start and width."""
    columns = Columns(1, count, at_once, b.lanes)
    with b.loop(0, columns.panels) as panel:
        for _, start, widths in columns.variants(b, panel):
            yield from ((v, start + v * b.lanes, width) for v, width in enumerate(widths))


def prepare_row(b: Builder, kernel: Kernel, row: Expr, to: Pointer) -> None:
    form, (x, _, gains, *_) = Format.of(kernel), kernel.inputs
    depth, source, factor = x.shape[1], b.inputs[0].at((row, 0), x.strides), None

    def raw(at: Expr, width: int) -> Expr:
        return b.load(source + at * x.strides[1], width, x.strides[1])

    if "epsilon" in dict(kernel.attrs):
        squares = [b.register(b.constant(0.0)) for _ in range(4)]
        for v, at, width in _vectors(b, depth, len(squares)):
            kept = raw(at, width)
            kept = (
                kept if width == b.lanes else b.select(b.first_lanes(width), kept, b.constant(0.0))
            )
            squares[v].set(b.fma(kept, kept, squares[v].value))
        total = b.across(
            b.let(functools.reduce(operator.add, (x.value for x in squares))), operator.add
        )
        mean = b.fma(total, b.constant(1 / depth), b.constant(kernel.attr("epsilon")))
        factor = b.let(b.constant(1.0) / b.intrinsic("sqrt", mean))

    def value(at: Expr, width: int) -> Expr:
        own = raw(at, width) if factor is None else raw(at, width) * factor
        return b.let(own * b.load(b.inputs[2] + at, width, gains.strides[0]))

    if not form.is_integer:
        elements = b.retyped(to, form.left)
        for _, at, width in _vectors(b, depth, 2):
            b.store(elements + at, value(at, width), width)
        return
    with b.loop(0, depth // form.block) as block:
        values = [value(block * form.block + at, b.lanes) for at in range(0, form.block, b.lanes)]
        _round_block(b, form, values, to + block * record_words(form))


def _round_block(b: Builder, form: Format, values: list[Expr], to: Pointer) -> None:
    # As an integer, a NaN is the largest. It then reaches the result by the scale.
    sizes = (b.let(b.reinterpret(b.intrinsic("fabs", x), "int32")) for x in values)
    peak = b.across(functools.reduce(b.maximum, sizes), b.maximum)
    peak = b.maximum(b.let(b.reinterpret(peak, "float32")), b.constant(SMALLEST_PEAK))
    most = float(np.iinfo(form.left).max)
    scale, inverse = b.let(peak * b.constant(1 / most)), b.let(b.constant(most) / peak)
    elements, total = b.retyped(to, form.left), b.constant(0.0)
    for v, x in enumerate(values):
        shifted = b.let(b.fma(x, inverse, b.constant(TO_INTEGER)))
        b.store(elements + v * b.lanes, b.cast(b.reinterpret(shifted, "int32"), form.left))
        whole = shifted - b.constant(TO_INTEGER)
        total = b.let(total + whole if v else whole)
    total = b.across(total, operator.add)
    start = b.cast(total * b.constant(-float(zero_point(form))), "int32")
    if form.dot.sums == "int16":
        start &= b.constant(0xFFFF, "int32")
    b.store(to + form.steps + SCALE, scale, 1)
    b.store(to + form.steps + START, b.let(b.reinterpret(start, "float32")), 1)
    if form.zeros:
        b.store(to + form.steps + TOTAL, b.let(total * scale), 1)
