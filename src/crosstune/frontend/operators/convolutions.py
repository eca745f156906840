"""Convolutions, plain and transposed."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from crosstune.arithmetic import ceil_div
from crosstune.frontend.limits import check_nodes
from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.tensor import (
    Tensor,
    alike,
    concat,
    floats,
    made,
    stack,
)
from crosstune.frontend.operators.windows import (
    Sweep,
    axis_settings,
    halved,
    shared_out,
    sweeps_of,
    with_channels_last,
)
from crosstune.frontend.refusal import Refusal
from crosstune.graph import ops
from crosstune.graph.nodes import Node
from crosstune.kernel.types import Shape
from crosstune.sizes import equal, is_fixed, larger, span

_DEEPEST_FILTER = 1 << 15  # Terms in one float32 total, which a longer sum would wear out.


def _conv(c: Call) -> Tensor:
    (x, filters), groups = alike(floats(c[0]), c[1]), c.attr("group", 1)
    if (
        not 2 < x.rank == filters.rank
        or not equal(x.shape[1], groups * filters.shape[1])
        or filters.shape[0] % groups
    ):
        raise Refusal(
            f"filters of shape {list(filters.shape)} in {groups} groups do not fit "
            f"an input of shape {list(x.shape)}"
        )
    sweeps = sweeps_of(c, x.shape[2:], filters.shape[2:])
    shape = (x.shape[0], filters.shape[0], *(sweep.stops for sweep in sweeps))
    y = made(shape, x.dtype, lambda: _convolved(x, filters, sweeps, groups).node)
    return y + c[2].reshape(1, -1, *[1] * len(sweeps)) if c.optional(2) else y


def _convolved(x: Tensor, filters: Tensor, sweeps: list[Sweep], groups: int) -> Tensor:
    for axis in range(2, x.rank):  # A window may see nothing but padding.
        x = Tensor(ops.never_empty(x.node, axis, 0))
    if not filters.is_constant:
        return _as_product(x, filters, sweeps, groups)
    if len(sweeps) > 2:
        return _plane_by_plane(x, filters, sweeps, groups)
    is_deep = math.prod(filters.shape[1:]) > _DEEPEST_FILTER and max(filters.shape[2:]) > 1
    if is_deep and "steps" not in filters.node.attrs:  # Sums of integers are exact.
        return _in_halves(x, filters, sweeps, groups)
    return Tensor(_sketched(x, filters, sweeps, groups))


def _in_halves(x: Tensor, filters: Tensor, sweeps: list[Sweep], groups: int) -> Tensor:
    """Adds up the two halves of the window, along its longest axis."""
    n = max(range(len(sweeps)), key=lambda n: sweeps[n].taps)
    first, second = (
        _convolved(part, filters.slice(2 + n, taps), [*sweeps[:n], way, *sweeps[n + 1 :]], groups)
        for part, way, taps in halved(x, 2 + n, sweeps[n])
    )
    return first + second


def _taps(x: Tensor, axis: int, sweep: Sweep) -> list[Tensor]:
    """What each tap sees along one axis."""
    x, length = x.pad(axis, sweep.before, sweep.after), (sweep.stops - 1) * sweep.stride + 1
    starts = range(0, sweep.taps * sweep.dilation, sweep.dilation)
    return [x.slice(axis, span(at, at + length, sweep.stride)) for at in starts]


def _plane_by_plane(x: Tensor, filters: Tensor, sweeps: list[Sweep], groups: int) -> Tensor:
    """The first spatial axis joins the batch, and its taps join the channels."""
    (first, *others), (count, depth) = sweeps, filters.shape[:2]
    batch, _, _, *plane = x.shape
    check_nodes(first.taps)
    taps = _taps(x.move(1, -1), 1, first)

    def convolved(images: Tensor, weights: Tensor) -> Tensor:
        images = images.reshape(batch * first.stops, *plane, -1).move(-1, 1)
        return _convolved(images, weights, others, groups)

    if depth == 1 and groups > 1:  # It stays depthwise, which only its own sketch makes fast.
        y = functools.reduce(Tensor.__add__, map(convolved, taps, filters.unstack(2)))
    else:
        joined = concat([tap.reshape(*tap.shape[:-1], groups, depth) for tap in taps], -1)
        y = convolved(joined, filters.move(2, 1).reshape(count, -1, *filters.shape[3:]))
    stops = [sweep.stops for sweep in sweeps]
    return y.move(1, -1).reshape(batch, *stops, count).move(-1, 1)


def _as_product(x: Tensor, filters: Tensor, sweeps: list[Sweep], groups: int) -> Tensor:
    """For filters that the model computes. They are rows, and each pixel's window is a column."""
    (count, depth), stops = filters.shape[:2], [sweep.stops for sweep in sweeps]
    batch, window = x.shape[0], math.prod(filters.shape[2:])
    check_nodes(int(window))
    for axis, sweep in enumerate(sweeps, 2):
        x = x.pad(axis, sweep.before, sweep.after)
    taps = [x]
    for axis, sweep in enumerate(sweeps, 2):
        taps = [own for tap in taps for own in _taps(tap, axis, sweep._replace(before=0, after=0))]
    if depth == 1 and count == groups:
        weights = filters.reshape(count, window, *[1] * len(stops)).unstack(1)
        return functools.reduce(Tensor.__add__, map(Tensor.__mul__, taps, weights))
    columns = stack(taps, 2).reshape(batch, groups, depth * window, -1)
    return (filters.reshape(groups, -1, depth * window) @ columns).reshape(batch, count, *stops)


def _sketched(x: Tensor, filters: Tensor, sweeps: list[Sweep], groups: int) -> Node:
    plain = groups == 1 and not any(s.taps > 1 or s.before or s.after for s in sweeps)

    def make(image: Node, shape: Shape, attrs: dict[str, Any]) -> Node:
        weights = filters.reshape(*filters.shape[:2], *attrs["window"]).transpose(2, 3, 1, 0).node
        if not plain:
            return Node("conv", (image, weights), shape, x.dtype, {**attrs, "groups": groups})
        for axis, stride in enumerate(attrs["strides"], 1):
            image = ops.sliced(image, axis, span(0, image.shape[axis], stride))
        return ops.matmul(image, weights)

    source, sweeps = x.node, list(sweeps)
    for axis, sweep in reversed(list(enumerate(sweeps))):  # A Pad before it becomes its own.
        inner, before, after = ops.without_zeros(source, 2 + axis)
        ends = before + sweep.before, after + sweep.after
        if is_fixed(ends) and max(ends) < sweep.taps:
            source, sweeps[axis] = inner, sweep._replace(before=before + sweep.before)
    return with_channels_last(source, sweeps, filters.shape[0], make)


def _conv_transpose(c: Call) -> Tensor:
    """A plain convolution that gives each phase of the stride its own channels, and a shuffle."""
    x, filters, groups, mode = c[0], c[1], c.attr("group", 1), c.attr("auto_pad", "NOTSET")
    rank, width = x.rank - 2, filters.shape[1]
    wanted, extras = c.attr("output_shape", [0] * rank)[-rank:], c.attr("output_padding")
    strides, crops, pads = [], [], []
    for axis, (stride, dilation, before, after) in enumerate(axis_settings(c, rank)):
        extent, taps = x.shape[2 + axis], filters.shape[2 + 2 * axis]
        reach = (taps - 1) * dilation + 1
        whole = (extent - 1) * stride + reach + (extras[axis] if extras else 0)
        if size := wanted[axis] or extent * stride * mode.startswith("SAME"):
            before = shared_out(whole - size, mode)[0]
        crops.append(span(before, before + (size or whole - before - after)))
        count = ceil_div(reach, stride)
        # The tap that each phase has at each step. The one past the last holds zeros.
        offsets = np.arange(stride)[:, None] + np.arange(count)[::-1] * stride
        chosen = np.where((offsets % dilation == 0) & (offsets < reach), offsets // dilation, taps)
        filters = filters.pad(2 + 2 * axis, 0, 1).take(chosen, 2 + 2 * axis)
        strides.append(stride)
        pads.append((count - 1, larger(ceil_div(crops[-1].stop, stride) - extent, 0)))
    filters = filters.reshape(groups, -1, *filters.shape[1:])
    phases, steps = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    filters = filters.transpose(0, *phases, 2, 1, *steps)
    filters = filters.reshape(-1, *filters.shape[-rank - 1 :])
    if bias := c.optional(2):
        bias = bias.reshape(groups, 1, width).broadcast(groups, math.prod(strides), width)
        bias = bias.reshape(-1)
    y = c.onnx("Conv", x, filters, bias, group=groups, pads=np.transpose(pads).ravel().tolist())
    batch, _, *extents = y.shape
    y = y.move(1, -1).reshape(batch, *extents, groups, *strides, width)
    pairs = itertools.chain.from_iterable((1 + axis, rank + 2 + axis) for axis in range(rank))
    y = y.transpose(0, *pairs, rank + 1, y.rank - 1)
    y = y.reshape(batch, *(n * s for n, s in zip(extents, strides, strict=True)), groups * width)
    for axis, crop in enumerate(crops, 1):
        y = y.slice(axis, crop)
    return y.move(-1, 1)


def _col2im(c: Call) -> Tensor:
    """Each tap's columns are spread out to the image's size, and the taps are summed."""
    image, window = tuple(c[1].value.tolist()), tuple(c[2].value.tolist())
    sweeps, rank = sweeps_of(c, image, window), len(image)
    x = c[0].reshape(c[0].shape[0], -1, *window, *(sweep.stops for sweep in sweeps))
    for axis, sweep in enumerate(sweeps):
        terms = []
        for part, positions in zip(x.unstack(2), sweep.positions, strict=True):
            hits = positions[:, None] == np.arange(sweep.extent)
            sources = np.where(hits.any(axis=0), hits.argmax(axis=0), sweep.stops)
            terms.append(part.pad(axis - rank, 0, 1).take(sources, axis - rank))
        x = functools.reduce(Tensor.__add__, terms)
    return x


CONVERTERS: dict[str, Converter] = {
    "Col2Im": _col2im,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
}
