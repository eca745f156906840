"""Poolings over a sliding window."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from crosstune.dtypes import BYTES
from crosstune.frontend.limits import check_nodes
from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.quantization import dequantized, quantized
from crosstune.frontend.operators.tensor import (
    Tensor,
    apply,
    constant,
    counting,
    extreme,
    floats,
    where,
)
from crosstune.frontend.operators.windows import (
    Sweep,
    halved,
    sweeps_of,
    with_channels_last,
)
from crosstune.frontend.refusal import Refusal
from crosstune.graph import ops
from crosstune.graph.nodes import Node
from crosstune.kernel.types import Shape
from crosstune.sizes import Undecided, at_least, is_fixed, largest

_MOST_SUMMED = 1024  # Taps. The sum of a larger window is made one axis at a time.
_MOST_SUMMED_ALONG = 1 << 12  # Taps on one axis. More are summed in parts.
_MOST_OVERLAP = 4


def _has_sketch(c: Call, sweeps: list[Sweep]) -> bool:
    return c[0].dtype == "float32" and len(sweeps) < 3 and bool(c[0].size) and not c.wants(1)


def _pooled(
    x: Tensor, sweeps: list[Sweep], reduce: str, counts: np.ndarray | None = None
) -> Tensor:
    if not all(at_least(sweep.extent, 1) for sweep in sweeps):
        raise Refusal("its windows see nothing but padding")

    if reduce == "sum" and math.prod(sweep.taps for sweep in sweeps) > _MOST_SUMMED:
        total = _long_sums(x, sweeps)
        return total if counts is None else total / counts
    return _in_one_kernel(x, sweeps, reduce, counts)


def _long_sums(x: Tensor, sweeps: list[Sweep]) -> Tensor:
    """Sums along one axis at a time, and a very long axis in parts."""

    def along_axis(x: Tensor, axis: int, sweep: Sweep) -> Tensor:
        if sweep.taps > _MOST_SUMMED_ALONG:
            first, second = (along_axis(y, axis, way) for y, way, _ in halved(x, axis, sweep))
            return first + second
        # The axis becomes the first of two, since the taps along the second are unrolled.
        x = x.move(axis, 2)
        width = math.prod(x.shape[3:])
        ways = [sweep, Sweep(width, 1, 1, 1, 0, 0, width)]
        sums = _in_one_kernel(x.reshape(*x.shape[:3], width), ways, "sum")
        return sums.reshape(*sums.shape[:3], *x.shape[3:]).move(2, axis)

    for axis, sweep in enumerate(sweeps, 2):
        x = along_axis(x, axis, sweep)
    return x


def _in_one_kernel(
    x: Tensor, sweeps: list[Sweep], reduce: str, counts: np.ndarray | None = None
) -> Tensor:
    def make(image: Node, shape: Shape, attrs: dict[str, Any]) -> Node:
        pooled = Node("pool", (image,), shape, x.dtype, {**attrs, "reduce": reduce})
        if counts is None:
            return pooled
        divisor = counts.flat[0] if np.ptp(counts) == 0 else counts[..., None]
        return ops.elementwise("divide", pooled, ops.const(divisor, x.dtype))

    return Tensor(with_channels_last(x.node, sweeps, x.shape[1], make))


def _fits_by_axes(sweeps: list[Sweep]) -> bool:
    """Windows that overlap are copied out, which must not take much more memory than the input."""
    return all(sweep.stops * sweep.taps <= _MOST_OVERLAP * sweep.extent for sweep in sweeps)


def _summed_by_axes(x: Tensor, sweeps: list[Sweep]) -> Tensor:
    for axis, sweep in reversed(list(enumerate(sweeps, 2))):
        x = x.pad(axis, sweep.before, max(int(sweep.positions.max()) + 1 - sweep.extent, 0))
        if sweep.dilation == 1 and (sweep.stops == 1 or sweep.stride == sweep.taps):
            x = x.slice(axis, range(sweep.stops * sweep.taps))
            windows = x.reshape(*x.shape[:axis], sweep.stops, sweep.taps, *x.shape[axis + 1 :])
        else:
            windows = x.take(sweep.positions.T + sweep.before, axis)
        x = windows.reduce("sum", [axis + 1], keep=False)
    return x


def _patches(x: Tensor, sweeps: list[Sweep], fill: float) -> list[Tensor]:
    """For each tap, what every window sees there."""
    check_nodes(2 * math.prod(sweep.taps for sweep in sweeps))
    for axis, sweep in enumerate(sweeps, 2):
        x = x.pad(axis, sweep.before, max(int(sweep.positions.max()) + 1 - sweep.extent, 0), fill)
    patches = [x]
    for axis, sweep in enumerate(sweeps, 2):
        starts = range(0, sweep.taps * sweep.dilation, sweep.dilation)
        rows = [range(at, at + sweep.stops * sweep.stride, sweep.stride) for at in starts]
        patches = [patch.slice(axis, row) for patch in patches for row in rows]
    return patches


def _max_pool(c: Call) -> Tensor | list[Tensor]:
    x = c[0]
    sweeps = sweeps_of(c, x.shape[2:], c.attr("kernel_shape"))
    if _has_sketch(c, sweeps):
        return _pooled(x, sweeps, "max")
    if x.dtype in BYTES and len(sweeps) < 3 and x.size and not c.wants(1):
        pooled = _pooled(dequantized(x, None, None), sweeps, "max")
        return quantized(pooled, constant(1, "float32"), None, x.dtype)
    patches = _patches(x, sweeps, extreme(x.dtype, highest=False))
    largest = functools.reduce(functools.partial(apply, "maximum"), patches)
    if not c.wants(1):
        return largest
    flat = np.arange(math.prod(extents := x.shape[2:]))
    places = flat.reshape(extents[::-1]).T if c.attr("storage_order") else flat.reshape(extents)
    first = constant(-1, "int64")
    taps = zip(patches, _patches(constant(places[None, None], "int64"), sweeps, -1), strict=True)
    for patch, place in reversed(list(taps)):
        first = where(patch.equals(largest) & (place >= 0), place, first)
    planes = np.arange(x.size // places.size).reshape(*x.shape[:2], *[1] * len(sweeps))
    return [largest, first + planes * places.size]


def _average_pool(c: Call) -> Tensor:
    sweeps = sweeps_of(c, c[0].shape[2:], c.attr("kernel_shape"))
    if not is_fixed([sweep.extent for sweep in sweeps]):
        return _average_of_any_size(c, sweeps)
    if c.attr("count_include_pad") and any(
        sweep.dilation > 1 and sweep.positions.max() >= sweep.extent + sweep.after
        for sweep in sweeps
    ):
        raise Refusal("runtimes differ on how to count a dilated window that overhangs the padding")
    counts, padded = np.ones(()), c.attr("count_include_pad", 0)
    for sweep in sweeps:
        low, high = -sweep.before * padded, sweep.extent + sweep.after * padded
        inside = (sweep.positions >= low) & (sweep.positions < high)
        counts = np.multiply.outer(counts, inside.sum(axis=0))
    if math.prod(sweep.taps for sweep in sweeps) > _MOST_SUMMED and _fits_by_axes(sweeps):
        return _summed_by_axes(c[0], sweeps) / counts
    if _has_sketch(c, sweeps):
        return _pooled(c[0], sweeps, "sum", counts)
    return functools.reduce(Tensor.__add__, _patches(floats(c[0]), sweeps, 0)) / counts


def _average_of_any_size(c: Call, sweeps: list[Sweep]) -> Tensor:
    x, taps, padded = c[0], math.prod(s.taps for s in sweeps), c.attr("count_include_pad")
    if not _has_sketch(c, sweeps) or (padded and any(sweep.dilation > 1 for sweep in sweeps)):
        raise Undecided
    reaches = [(s.stops - 1) * s.stride + (s.taps - 1) * s.dilation + 1 - s.before for s in sweeps]
    beyond = [
        largest(end - s.extent - s.after * bool(padded))
        for end, s in zip(reaches, sweeps, strict=True)
    ]
    if max(beyond) <= 0 and (padded or not any(sweep.before for sweep in sweeps)):
        return _pooled(x, sweeps, "sum", np.array(taps))
    counts = constant(1.0, x.dtype)
    for axis, sweep in enumerate(sweeps, 2):
        low, high = (-sweep.before, sweep.extent + sweep.after) if padded else (0, sweep.extent)
        starts = counting(sweep.stops, axis, x.rank + 1) * sweep.stride - sweep.before
        places = starts + np.arange(sweep.taps) * sweep.dilation
        counts *= ((places >= low) & (places < high)).cast(x.dtype).reduce("sum", [-1], keep=False)
    return _pooled(x, sweeps, "sum") / counts


def _lp_pool(c: Call) -> Tensor:
    sweeps, p = sweeps_of(c, c[0].shape[2:], c.attr("kernel_shape")), c.attr("p", 2)
    patches = _patches(apply("power", apply("abs", c[0]), p), sweeps, 0)
    return apply("power", functools.reduce(Tensor.__add__, patches), 1 / p)


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
}
