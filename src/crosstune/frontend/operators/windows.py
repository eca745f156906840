"""Where the window of a convolution or a pooling goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from crosstune.arithmetic import ceil_div
from crosstune.frontend.operators.call import Call
from crosstune.frontend.operators.tensor import Tensor
from crosstune.frontend.refusal import Refusal
from crosstune.graph import ops
from crosstune.graph.nodes import Node
from crosstune.kernel.types import Shape
from crosstune.sizes import at_least, larger, largest, smaller, smallest, span


class Sweep(NamedTuple):
    """A window's way along one axis."""

    extent: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    stops: int

    @property
    def positions(self) -> np.ndarray:
        """In the input without its padding, with a row for each tap."""
        starts = np.arange(self.stops) * self.stride - self.before
        return starts + np.arange(self.taps)[:, None] * self.dilation


def axis_settings(c: Call, rank: int) -> list[tuple[int, int, int, int]]:
    """Each axis's stride, dilation and two paddings."""
    pads = c.attr("pads", [0] * 2 * rank)
    steps = (c.attr(name, [1] * rank) for name in ("strides", "dilations"))
    return list(zip(*steps, pads[:rank], pads[rank:], strict=True))


def shared_out(total: int, mode: str) -> tuple[int, int]:
    less, more = larger(total, 0) // 2, ceil_div(larger(total, 0), 2)
    return (less, more) if mode == "SAME_UPPER" else (more, less)


def sweeps_of(c: Call, extents: Shape, window: Shape) -> list[Sweep]:
    mode, found = c.attr("auto_pad", "NOTSET"), []
    if len(extents) != len(window):
        raise Refusal(f"its window has {len(window)} axes, and its input {len(extents)}")
    for extent, taps, setting in zip(extents, window, axis_settings(c, len(window)), strict=True):
        stride, dilation, before, after = setting
        width = (taps - 1) * dilation + 1
        if mode.startswith("SAME"):
            before, after = shared_out((extent - 1) // stride * stride + width - extent, mode)
        if mode == "VALID":
            before = after = 0
        if min(taps, stride, dilation) < 1 or min(smallest(before), smallest(after)) < 0:
            raise Refusal(
                "its window, strides and dilations are not all positive, or its padding is negative"
            )
        room = extent + before + after - width
        count = room // stride + 1
        # A window may hang over the end, but not start beyond the input.
        if c.attr("ceil_mode"):
            most = smaller(ceil_div(room, stride) + 1, ceil_div(extent + before, stride))
            count = larger(count, most)
        if not at_least(count, 1):
            raise Refusal(f"its window spans {width}, and its padded input only {room + width}")
        found.append(Sweep(extent, taps, stride, dilation, before, after, count))
    return found


def halved(x: Tensor, axis: int, sweep: Sweep) -> Iterator[tuple[Tensor, Sweep, range]]:
    """Yields what each half of a window's taps sees, its way over that, and those taps."""
    reach = (sweep.stops - 1) * sweep.stride + 1  # Of one tap.
    last = reach + (sweep.taps - 1) * sweep.dilation
    x = x.pad(axis, sweep.before, largest(larger(last - sweep.before - x.shape[axis], 0)))
    for taps in (range(sweep.taps // 2), range(sweep.taps // 2, sweep.taps)):
        first, stop = taps[0] * sweep.dilation, taps[-1] * sweep.dilation + reach
        part = Tensor(ops.sliced(x.node, axis, span(first, stop)))
        yield part, sweep._replace(extent=stop - first, taps=len(taps), before=0, after=0), taps


def with_channels_last(
    x: Node, sweeps: list[Sweep], channels: int, make: Callable[[Node, Shape, dict[str, Any]], Node]
) -> Node:
    """`make` gets the input, the result's shape and the window's attributes, as sketches take them.

    A 1-D window is a single row. The transposes cancel against those of the next layers.
    """
    rank, lift = len(x.shape), (1,) * (2 - len(sweeps))
    to_last, stops = (0, *range(2, rank), 1), [sweep.stops for sweep in sweeps]
    attrs = {
        "window": (*lift, *(sweep.taps for sweep in sweeps)),
        "strides": (*lift, *(sweep.stride for sweep in sweeps)),
        "dilations": (*lift, *(sweep.dilation for sweep in sweeps)),
        "pads": (*[0] * len(lift), *(sweep.before for sweep in sweeps)),
    }
    image = ops.reshape(ops.transpose(x, to_last), (x.shape[0], *lift, *x.shape[2:], x.shape[1]))
    result = make(image, (x.shape[0], *lift, *stops, channels), attrs)
    return ops.transpose(ops.reshape(result, (x.shape[0], *stops, channels)), ops.inverse(to_last))
