"""Convolutions and poolings, in the forms that the sketches do not take as they are."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from crosstune.arithmetic import ceil_div
from crosstune.frontend.limits import check_nodes
from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.tensor import Tensor, apply, constant, extreme, where
from crosstune.kernel.types import Shape


class _Sweep(NamedTuple):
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


def _settings(c: Call, rank: int) -> list[tuple[int, int, int, int]]:
    """Each axis's stride, dilation and two paddings."""
    pads = c.attr("pads", [0] * 2 * rank)
    steps = (c.attr(name, [1] * rank) for name in ("strides", "dilations"))
    return list(zip(*steps, pads[:rank], pads[rank:], strict=True))


def _shared_out(total: int, mode: str) -> tuple[int, int]:
    less, more = max(total, 0) // 2, ceil_div(max(total, 0), 2)
    return (less, more) if mode == "SAME_UPPER" else (more, less)


def _sweeps(c: Call, extents: Shape, window: Shape) -> list[_Sweep]:
    mode, found = c.attr("auto_pad", "NOTSET"), []
    for extent, taps, setting in zip(extents, window, _settings(c, len(window)), strict=True):
        stride, dilation, before, after = setting
        span = (taps - 1) * dilation + 1
        if mode.startswith("SAME"):
            before, after = _shared_out((extent - 1) // stride * stride + span - extent, mode)
        room = extent + before + after - span
        count = room // stride + 1
        # A window may hang over the end, but not start beyond the input.
        if c.attr("ceil_mode") and room % stride and count * stride < extent + before:
            count += 1
        found.append(_Sweep(extent, taps, stride, dilation, before, after, count))
    return found


def _pads(sweeps: list[_Sweep]) -> list[int]:
    return [sweep.before for sweep in sweeps] + [sweep.after for sweep in sweeps]


def _with_explicit_pads(c: Call, sweeps: list[_Sweep]) -> Tensor | None:
    """TVM pads with an operator of its own, and wrongly under a dilation."""
    if c.attr("auto_pad", "NOTSET") == "NOTSET":
        return None
    kept = {x.name: c.attr(x.name) for x in c.node.attribute if x.name != "auto_pad"}
    return c.onnx(c.node.op_type, *c.inputs, **kept | {"pads": _pads(sweeps)})


def _conv(c: Call) -> Tensor | None:
    return _with_explicit_pads(c, _sweeps(c, c[0].shape[2:], c[1].shape[2:]))


def _patches(x: Tensor, sweeps: list[_Sweep], fill: float) -> list[Tensor]:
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


def _sketched(c: Call, sweeps: list[_Sweep]) -> bool:
    return c[0].dtype == "float32" and len(sweeps) < 3 and not c.wants(1)


def _max_pool(c: Call) -> Tensor | list[Tensor] | None:
    x = c[0]
    sweeps = _sweeps(c, x.shape[2:], c.attr("kernel_shape"))
    if _sketched(c, sweeps):
        return _with_explicit_pads(c, sweeps)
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


def _average_pool(c: Call) -> Tensor | None:
    sweeps = _sweeps(c, c[0].shape[2:], c.attr("kernel_shape"))
    if c.attr("count_include_pad") and any(
        sweep.dilation > 1 and sweep.positions.max() >= sweep.extent + sweep.after
        for sweep in sweeps
    ):
        raise ValueError(
            "runtimes differ on how to count a dilated window that overhangs the padding"
        )
    if _sketched(c, sweeps):
        return _with_explicit_pads(c, sweeps)
    counts, padded = np.ones(()), c.attr("count_include_pad", 0)
    for sweep in sweeps:
        low, high = -sweep.before * padded, sweep.extent + sweep.after * padded
        inside = (sweep.positions >= low) & (sweep.positions < high)
        counts = np.multiply.outer(counts, inside.sum(axis=0))
    return functools.reduce(Tensor.__add__, _patches(c[0], sweeps, 0)) / counts


def _lp_pool(c: Call) -> Tensor:
    sweeps, p = _sweeps(c, c[0].shape[2:], c.attr("kernel_shape")), c.attr("p", 2)
    patches = _patches(apply("power", apply("abs", c[0]), p), sweeps, 0)
    return apply("power", functools.reduce(Tensor.__add__, patches), 1 / p)


def _conv_transpose(c: Call) -> Tensor:
    """A plain convolution that gives each phase of the stride its own channels, and a shuffle."""
    x, filters, groups, mode = c[0], c[1], c.attr("group", 1), c.attr("auto_pad", "NOTSET")
    rank, width = x.rank - 2, filters.shape[1]
    wanted, extras = c.attr("output_shape", [0] * rank)[-rank:], c.attr("output_padding")
    strides, crops, pads = [], [], []
    for axis, (stride, dilation, before, after) in enumerate(_settings(c, rank)):
        extent, taps = x.shape[2 + axis], filters.shape[2 + 2 * axis]
        span = (taps - 1) * dilation + 1
        whole = (extent - 1) * stride + span + (extras[axis] if extras else 0)
        if size := wanted[axis] or extent * stride * mode.startswith("SAME"):
            before = _shared_out(whole - size, mode)[0]
        crops.append(range(before, before + (size or whole - before - after)))
        count = ceil_div(span, stride)
        # The tap that each phase has at each step. The one past the last holds zeros.
        offsets = np.arange(stride)[:, None] + np.arange(count)[::-1] * stride
        chosen = np.where((offsets % dilation == 0) & (offsets < span), offsets // dilation, taps)
        filters = filters.pad(2 + 2 * axis, 0, 1).take(chosen, 2 + 2 * axis)
        strides.append(stride)
        pads.append((count - 1, max(ceil_div(crops[-1].stop, stride) - extent, 0)))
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
    sweeps, rank = _sweeps(c, image, window), len(image)
    x = c[0].reshape(c[0].shape[0], -1, *window, *(sweep.stops for sweep in sweeps))
    for axis, sweep in enumerate(sweeps):
        terms = []
        for part, positions in zip(x.unstack(2), sweep.positions, strict=True):
            hits = positions[:, None] == np.arange(sweep.extent)
            sources = np.where(hits.any(axis=0), hits.argmax(axis=0), sweep.stops)
            terms.append(part.pad(axis - rank, 0, 1).take(sources, axis - rank))
        x = functools.reduce(Tensor.__add__, terms)
    return x


def _local_response(c: Call) -> Tensor:
    x, size = c[0], c.attr("size")
    check_nodes(2 * size)
    squares = (x * x).pad(1, (size - 1) // 2, size // 2)
    shifted = (squares.slice(1, range(at, at + x.shape[1])) for at in range(size))
    total = functools.reduce(Tensor.__add__, shifted) * (c.attr("alpha", 1e-4) / size)
    return x / apply("power", total + c.attr("bias", 1.0), c.attr("beta", 0.75))


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "Col2Im": _col2im,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "LRN": _local_response,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
}
