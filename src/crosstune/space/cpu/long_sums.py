"""Sums that are too long for one float32 total, which would lose the last digits of each term.

add the terms that fill no block
for block:
    add its terms, from zero
    add that total to one in float64

A sum that is never longer than `LONGEST_PLAIN_SUM` has none of this in its code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from crosstune.sizes import largest

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr, Register

LONGEST_PLAIN_SUM = 1 << 14
_BLOCK = 1 << 10  # Terms. It is a whole number of words of any type.


def sum_in_blocks(
    b: Builder, totals: Sequence[Register], terms: int, add: Callable[[Expr, int], None]
) -> None:
    """`add(first, count)` emits the code that adds those of the terms to the float32 `totals`."""
    if largest(terms) <= LONGEST_PLAIN_SUM:
        add(0, terms)
        return
    blocks, rest = divmod(terms, _BLOCK)
    add(blocks * _BLOCK, rest)
    with b.when(blocks > 0):
        wide = [b.register(b.cast(total.value, "float64")) for total in totals]
        with b.loop(0, blocks) as block:
            for total in totals:
                total.set(b.constant(0.0))
            add(b.let(block * _BLOCK), _BLOCK)
            for total, whole in zip(totals, wide, strict=True):
                whole.set(whole.value + b.cast(total.value, "float64"))
        for total, whole in zip(totals, wide, strict=True):
            total.set(b.cast(whole.value, "float32"))
