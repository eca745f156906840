"""GridSample and DeformConv: look-ups at positions that the model computes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.resize import cubic_weight
from crosstune.frontend.operators.tensor import Tensor, along, apply, clip, where

Tap = tuple[Tensor, Tensor]  # Whole positions along one axis, as floats, and their weights.


def _taps(at: Tensor, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(apply("round", at), where(at.equals(at), 1.0, at))]
    low = apply("floor", at)
    past = at - low
    if mode.endswith("linear"):
        return [(low, 1 - past), (low + 1, past)]
    distances = past + 1, past, 1 - past, 2 - past
    return [(low + n, cubic_weight(x, -0.75)[n in (-1, 2)]) for n, x in enumerate(distances, -1)]


def _sampled(x: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    """`x` has a batch, the sampled axes and channels. Outside it, all is zero."""
    batch, *extents, channels = x.shape
    table, terms = x.reshape(-1, channels), []
    for corner in itertools.product(*taps):
        rows: Tensor | np.ndarray = along(np.arange(batch), 0, corner[0][0].rank)
        insides = []
        for (at, _), extent in zip(corner, extents, strict=True):
            insides.append((at >= 0) & (at < extent))
            rows = where(insides[-1], at, 0).cast("int64") + rows * extent
        inside = functools.reduce(Tensor.__and__, insides)
        weight = functools.reduce(Tensor.__mul__, (weight for _, weight in corner))
        value = table.take(rows, 0) * weight.reshape(*weight.shape, 1)
        terms.append(where(inside.reshape(*inside.shape, 1), value, 0))
    return functools.reduce(Tensor.__add__, terms)


def _reflected(at: Tensor, low: float, high: float) -> Tensor:
    period = 2 * (high - low) or math.inf
    nearest = apply("floor", (at - low) / period + 0.5) * (2 * (high - low))
    return apply("abs", at - low - nearest) + low


def _grid_sample(c: Call) -> Tensor:
    x, mode, padding = c[0], c.attr("mode", "linear"), c.attr("padding_mode", "zeros")
    margin, taps = 0 if c.attr("align_corners") else 0.5, []

    def inside(at: Tensor, extent: int) -> Tensor:
        at = _reflected(at, -margin, extent - 1 + margin) if padding == "reflection" else at
        return at if padding == "zeros" else clip(at, 0, extent - 1)

    for unit, extent in zip(c[1].unstack(-1)[::-1], x.shape[2:], strict=True):
        at = (unit + 1) * ((extent - 1) / 2 + margin) - margin
        if mode.endswith("cubic"):
            taps.append([(inside(place, extent), weight) for place, weight in _taps(at, mode)])
        else:
            taps.append(_taps(inside(at, extent), mode))
    return _sampled(x.move(1, -1), taps).move(-1, 1)


def _deform_conv(c: Call) -> Tensor:
    x, filters, parts = c[0], c[1], c.attr("offset_group", 1)
    (batch, channels, *extents), window, counts = x.shape, filters.shape[2:], c[2].shape[2:]
    rank, taps = len(window), []
    offsets = c[2].reshape(batch * parts, *window, rank, *counts).unstack(1 + rank)
    for axis, offset in enumerate(offsets):
        stride, dilation = (c.attr(name, [1] * rank)[axis] for name in ("strides", "dilations"))
        at = along(np.arange(window[axis]) * dilation, 1 + axis, offset.rank)
        at = at + along(np.arange(counts[axis]) * stride, 1 + rank + axis, offset.rank)
        taps.append(_taps(offset + (at - c.attr("pads", [0] * rank)[axis]), "linear"))
    seen = _sampled(x.reshape(batch * parts, -1, *extents).move(1, -1), taps)
    if mask := c.optional(4):
        seen *= mask.reshape(*seen.shape[:-1], 1)
    columns = seen.move(-1, 1).reshape(batch, channels * math.prod(window), *counts)
    filters = filters.reshape(filters.shape[0], -1, *[1] * rank)
    return c.onnx("Conv", columns, filters, c.optional(3), group=c.attr("group", 1))


CONVERTERS: dict[str, Converter] = {"DeformConv": _deform_conv, "GridSample": _grid_sample}
