"""Operators that move values and compute none. Most become views, or look-ups."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype
from onnx.numpy_helper import to_array

from crosstune.arithmetic import ceil_div
from crosstune.frontend.limits import check_size
from crosstune.frontend.operators import definitions, shape_arithmetic
from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.tensor import (
    Tensor,
    aligned,
    along,
    clip,
    common_shape,
    concat,
    constant,
    counting,
    of_sizes,
    unless,
    where,
)
from crosstune.frontend.refusal import Refusal
from crosstune.graph import ops
from crosstune.sizes import (
    Positions,
    at_least,
    equal,
    is_fixed,
    is_variable,
    is_zero_with,
    larger,
    smaller,
    span,
)


def _slice(c: Call) -> Tensor:
    x, starts, ends = c[0], c.setting("starts", 1, []), c.setting("ends", 2, [])
    axes, steps = c.setting("axes", 3, range(len(starts))), c.setting("", 4, [1] * len(starts))
    for axis, start, end, step in zip(map(c.axis, axes), starts, ends, steps, strict=True):
        x = _clamped_slice(x, axis, start, end, step)
    return x


def _clamped_slice(x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
    positions = _sliced(x.shape[axis], start, end, step)
    if isinstance(positions, range) or step < 0:
        return x.slice(axis, positions)
    return Tensor(ops.sliced(x.node, axis, positions))  # Their bounds may not show that they fit.


def _sliced(extent: int, start: int, end: int, step: int = 1) -> Positions:
    if is_fixed((extent, start, end)):
        return range(extent)[max(start, -extent) : end : step]
    start, end = (_from_the_start(at, extent) for at in (start, end))
    if step > 0:  # In this form, slices of one length have one formula for it.
        first = larger(start, 0)
        return span(first, first + larger(smaller(end, extent) - first, 0), step)
    first = smaller(larger(start, 0), extent - 1)
    return span(first, first - larger(first - larger(end, -1), 0), step)


def _from_the_start(place: int, extent: int) -> Any:
    """A negative place counts from the end. One that varies may be negative at only some sizes."""
    return place + extent * smaller(larger(-place, 0), 1)


def _range(c: Call) -> Tensor | list[Tensor]:
    if all(x.formulas is None for x in c.tensors):
        return definitions.of_constants(c)
    start, stop, step = map(shape_arithmetic.whole_number, c.tensors)
    places = counting(larger(ceil_div(stop - start, step), 0))
    places = places * step if step != 1 else places
    return (places + start if start else places).cast(c[0].dtype)


def _split(c: Call) -> list[Tensor]:
    axis, count = c.axis(c.attr("axis", 0)), len(c.node.output)
    extent = c[0].shape[axis]
    sizes = c.setting("split", 1)
    if sizes and not (equal(sum(sizes), extent) and all(at_least(n, 0) for n in sizes)):
        raise Refusal(f"its parts do not add up to {extent}")
    # Only `num_outputs` lets the last part be shorter than the others.
    if is_variable(extent) and not (sizes or c.attr("num_outputs") or equal(extent % count, 0)):
        raise Refusal(f"{count} equal parts cannot be made of {extent}")
    bounds = [0, *itertools.accumulate(sizes or [ceil_div(extent, count)] * count)]
    return [_clamped_slice(c[0], axis, a, b) for a, b in itertools.pairwise(bounds)]


def _reshape(c: Call) -> Tensor:
    x, shape = c[0], c.setting("shape", 1, [])
    if c.attr("allowzero"):
        return x.reshape(*shape)
    # A 0 stands for the input's own extent, so a size may be 0 only where that one is.
    for axis, extent in enumerate(shape):
        if not is_zero_with(x.shape[axis] if axis < x.rank else 1, extent):
            at_least(extent, 1)
    return x.reshape(*(extent or x.shape[axis] for axis, extent in enumerate(shape)))


def _flatten(c: Call) -> Tensor:
    x, axis = c[0], c.attr("axis", 1)
    axis = axis if axis == x.rank else c.axis(axis)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(c: Call) -> Tensor:
    x, given = c[0], np.ravel(c.setting("axes", 1, [])).tolist()
    if not given and any(is_variable(n) and n.bounds[0] <= 1 for n in x.shape):
        raise Refusal("its result has fewer axes where a size is 1")
    axes = set(map(c.axis, given)) or {axis for axis, n in enumerate(x.shape) if n == 1}
    return x.reshape(*(extent for axis, extent in enumerate(x.shape) if axis not in axes))


def _unsqueeze(c: Call) -> Tensor:
    given, shape = np.ravel(c.setting("axes", 1, [])).tolist(), list(c[0].shape)
    for axis in sorted(c.axis(axis, c[0].rank + len(given)) for axis in given):
        shape.insert(axis, 1)
    return c[0].reshape(*shape)


def _shape(c: Call) -> Tensor:
    return of_sizes(c[0].shape[c.attr("start", 0) : c.attr("end")])


def _expand(c: Call) -> Tensor:
    x, other = aligned([c[0], constant(False).broadcast(*c[1].value.tolist())])
    return x.broadcast(*common_shape(x.shape, other.shape))


def _constant_of_shape(c: Call) -> Tensor:
    fill = to_array(c.attr("value")) if c.attr("value") else np.float32(0)
    return constant(fill.reshape(())).broadcast(*c[0].value.tolist())


def _tile(c: Call) -> Tensor:
    pairs = list(zip(c[1].value.tolist(), c[0].shape, strict=True))
    x = c[0].reshape(*(n for _, extent in pairs for n in (1, extent)))
    return x.broadcast(*itertools.chain(*pairs)).reshape(*map(math.prod, pairs))


def _pad(c: Call) -> Tensor:
    x, pads, mode = c[0], c.setting("pads", 1, []), c.attr("mode", "constant")
    axes = [c.axis(axis) for axis in c.setting("", 3, range(x.rank))]
    fill = c[2] if c.optional(2) and c[2].size else c.attr("value", 0)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        ends = larger(before, 0), larger(after, 0)
        x = x.pad(axis, *ends, fill) if mode == "constant" else x
        x = x.slice(axis, span(larger(-before, 0), x.shape[axis] + smaller(after, 0)))
        if mode != "constant" and any(ends):
            x = x.take(_padded_places(x.shape[axis], ends, mode), axis)
    return x


def _padded_places(extent: int, ends: tuple[int, int], mode: str) -> Tensor:
    check_size([extent + sum(ends)])
    if is_fixed((extent, *ends)):
        return constant(np.pad(np.arange(extent), ends, mode), "int64")  # type: ignore[call-overload]
    places = counting(extent + sum(ends)) - ends[0]
    if mode == "edge":
        return clip(places, 0, extent - 1)
    if not at_least(extent, 1 if mode == "wrap" else larger(*ends) + 1):
        raise Refusal("its padding is longer than its input")
    if mode == "wrap":
        places += extent * ends[0]  # So that none is negative.
        return places - places / extent * extent
    return where(places < 0, -places, where(places < extent, places, -places + (2 * extent - 2)))


def _trilu(c: Call) -> Tensor:
    rows, columns = c[0].shape[-2:]
    diagonals = counting(columns) - counting(rows, 0, 2)
    k = c[1].reshape() if c.optional(1) else 0
    return where(diagonals >= k if c.attr("upper", 1) else diagonals <= k, c[0], 0)


def _eye_like(c: Call) -> Tensor:
    dtype = tensor_dtype_to_np_dtype(c.attr("dtype")).name if c.attr("dtype") else c[0].dtype
    return constant(np.eye(c[0].shape[0], c[0].shape[1], c.attr("k", 0), dtype))


def _depth_to_space(c: Call) -> Tensor:
    (batch, _, height, width), size = c[0].shape, c.attr("blocksize")
    if c.attr("mode") == "CRD":
        x = c[0].reshape(batch, -1, size, size, height, width).transpose(0, 1, 4, 2, 5, 3)
    else:
        x = c[0].reshape(batch, size, size, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    return x.reshape(batch, -1, height * size, width * size)


def _space_to_depth(c: Call) -> Tensor:
    (batch, channels, height, width), size = c[0].shape, c.attr("blocksize")
    x = c[0].reshape(batch, channels, height // size, size, width // size, size)
    x = x.transpose(0, *((1, 3, 5) if c.attr("mode") == "CRD" else (3, 5, 1)), 2, 4)
    return x.reshape(batch, -1, height // size, width // size)


def _one_hot(c: Call) -> Tensor:
    indices, depth = c[0].cast("int64"), int(c[1].value.item())
    axis = c.axis(c.attr("axis", -1), indices.rank + 1)
    indices = indices.reshape(*indices.shape[:axis], 1, *indices.shape[axis:])
    indices = where(indices < 0, indices + depth, indices) if c.opset >= 11 else indices
    off, on = c[2].unstack(0)
    return where(indices.equals(along(np.arange(depth), axis, indices.rank)), on, off)


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As NumPy's `take_along_axis`. The indices have to lie inside the axis."""
    flat = indices * math.prod(x.shape[axis + 1 :])
    for other, extent in enumerate(x.shape):
        if other != axis:
            flat += counting(extent, other, x.rank, flat.dtype) * math.prod(x.shape[other + 1 :])
    return x.reshape(-1).take(flat, 0)


def checked_indices(indices: Tensor, extent: int) -> Tensor:
    """Looking an index up in 0, 1, 2, ... resolves a negative one and fails on a bad one."""
    return counting(extent).take(indices, 0)


def checked_lengths(lengths: Tensor, most: int) -> Tensor:
    error = f"a sequence's length is not from 0 to {most}"
    return unless((lengths < 0) | (lengths > most), error, lengths)


def _gather_elements(c: Call) -> Tensor:
    x, axis = c[0], c.axis(c.attr("axis", 0))
    for other, extent in enumerate(c[1].shape):
        x = x if other == axis else x.slice(other, span(0, extent))
    return take_along(x, checked_indices(c[1], x.shape[axis]), axis)


def _gather_nd(c: Call) -> Tensor:
    x, batch, depth = c[0], c.attr("batch_dims", 0), c[1].shape[-1]
    flat = counting(math.prod(x.shape[:batch]))
    flat = flat.reshape(*x.shape[:batch], *[1] * (c[1].rank - 1 - batch))
    for column, extent in zip(c[1].unstack(-1), x.shape[batch:], strict=False):
        flat = flat * extent + checked_indices(column, extent)
    return x.reshape(-1, *x.shape[batch + depth :]).take(flat, 0)


def _reverse_sequence(c: Call) -> Tensor:
    x, time, batch = c[0], c.attr("time_axis", 0), c.attr("batch_axis", 1)
    lengths = c[1].reshape(*along(np.empty(c[1].size), batch, x.rank).shape)
    steps = along(np.arange(x.shape[time]), time, x.rank)
    lengths = checked_lengths(lengths, x.shape[time])
    sources = where(lengths > steps, lengths - 1 - steps, steps)
    return take_along(x, clip(sources, 0, x.shape[time] - 1), time)


def _tensor_scatter(c: Call) -> Tensor:
    cache, update, axis = c[0], c[1], c.axis(c.attr("axis", -2))
    length, count = cache.shape[axis], update.shape[axis]
    starts = (c.optional(2) or constant([0], "int64")).reshape(-1, *[1] * (cache.rank - 1))
    circular = c.attr("mode") == "circular"
    if not circular:
        starts = unless(
            (starts < 0) | (starts > length - count), "the update lies outside the cache", starts
        )
    offsets = along(np.arange(length), axis, cache.rank) - starts
    offsets = c.onnx("Mod", offsets, constant(length, offsets.dtype)) if circular else offsets
    written = (offsets >= 0) & (offsets < count)
    return where(written, take_along(update, where(written, offsets, 0), axis), cache)


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda c: concat(c.tensors, c.axis(c.attr("axis"))),
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Gather": lambda c: c[0].take(c[1], c.axis(c.attr("axis", 0))),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda c: c[0],
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "Shape": _shape,
    "Size": lambda c: of_sizes(c[0].size),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "TensorScatter": _tensor_scatter,
    "Tile": _tile,
    "Transpose": lambda c: c[0].transpose(*map(c.axis, c.attr("perm", range(c[0].rank)[::-1]))),
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
