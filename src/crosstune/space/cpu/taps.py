"""Which of a window's taps fall on the input."""

from __future__ import annotations

from typing import TYPE_CHECKING

from crosstune.kernel.geometry import WindowAxis

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr


def valid_taps(b: Builder, axis: WindowAxis, output: Expr) -> tuple[Expr, Expr]:
    """The range of an output's taps that miss the padding."""
    if not axis.padded:
        return 0, axis.taps
    first, round_up = axis.source(output), axis.dilation - 1
    start = b.divmod(b.max(0 - first, 0) + round_up, axis.dilation)[0]
    stop = b.divmod(b.max(axis.inputs - first, 0) + round_up, axis.dilation)[0]
    return start, b.min(stop, axis.taps)
