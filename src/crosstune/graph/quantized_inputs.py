"""Turns the input of an int8 layer into bytes.

It is scaled as the model runs, so that no value is clipped: row by row for a dense layer or a 1x1
convolution, and image by image for a wider window. Only the user's own samples may give an image a
fixed range, which saves that pass.

Where a few channels are much larger than the rest, they would take the whole range. So each
channel is first divided by a factor, which its weights are multiplied by (as in SmoothQuant).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crosstune.arrays import Array
from crosstune.graph import ops
from crosstune.graph.affine import multiply_add
from crosstune.graph.nodes import VIEWS, Node

SMALLEST_RANGE = 1e-20
_CLIPPINGS = (1.0, 0.85, 0.7, 0.55, 0.4)  # Shares of the sampled range that are tried.
_QUIETEST = 0.02  # A channel counts as at least this share of the largest.
_LOWEST_GELU = -0.17
_NORMED_SIZE = 3.0  # About the largest value of a channel with a deviation of 1.


class Sample(NamedTuple):
    """A layer's input on real data, by channel."""

    low: Array
    high: Array
    rows: Array  # Some of its pixels or tokens.
    may_fix_range: bool = True  # The data is the user's own.


class QuantizedInput(NamedTuple):
    """x = (values - zero) * scale * factors + offset"""

    values: Node
    scale: Node
    zero: float
    factors: Array  # For each channel.
    offset: float
    mean: Array | None  # Of `values - zero`, for each channel, if there are samples.
    restored: Node | None  # x as the bytes give it, if a residual sum may read that.


def in_fixed_range(x: Node, sample: Sample, layers: Sequence[Node]) -> QuantizedInput:
    """Quantises with one range, which is that of the sample. Values beyond it are clipped."""
    factors = _factors(np.maximum(-sample.low, sample.high), layers)
    low, high = min((sample.low / factors).min(), 0), max((sample.high / factors).max(), 0)
    rows, span = sample.rows / factors, max(high - low, SMALLEST_RANGE)
    zero = round(-255 * low / span)

    def error(step: float) -> float:
        kept = np.clip(np.rint(rows / step), -zero, 255 - zero) * step
        return float(np.sum(((kept - rows) * factors) ** 2))

    step = min((share * span / 255 for share in _CLIPPINGS), key=error)
    scales = ops.const(step * factors, "float32")
    values = ops.elementwise("quantize_linear", x, scales, zero, dtype="uint8")
    restored = ops.elementwise("dequantize_linear", values, scales, zero, dtype="float32")
    scale, mean = ops.const(step, "float32"), rows.mean(0) / step
    return QuantizedInput(values, scale, zero, factors, 0.0, mean, restored)


def scaled_at_run_time(
    old: Node, x: Node, sample: Sample | None, layers: Sequence[Node], is_private: bool
) -> QuantizedInput:
    """Quantises `x` with a scale for each row, or for each image if any layer has a window.

    `old` is the same tensor in the float32 graph, and `is_private` says that only the layers read
    it. After an activation with a lower bound, all 256 steps lie above that.
    """
    is_image, has_window = len(x.shape) == 4, any(layer.op == "conv" for layer in layers)
    bound = _lower_bound(old)
    if has_window and bound is not None:  # Its padding has to be 0 in every image.
        bound = 0.0 if bound >= 0 else None
    offset = bound or 0.0
    if sample:
        factors = _factors(np.maximum(offset - sample.low, sample.high - offset), layers)
    else:
        factors = np.ones(x.shape[-1]) if is_image else _factors(_likely_sizes(old), layers)
    is_plain = not offset and bool(np.all(factors == 1))
    first = second = x
    if not is_plain:
        # Unless it can be stored scaled at no cost, each of the two passes scales it for itself.
        first = multiply_add(x, 1 / factors, -offset / factors)
        is_free = is_private and old.op not in ("input", *VIEWS)
        second = first if is_free else multiply_add(x, 1 / factors, -offset / factors)
    # Magnitudes are in the order of their bits, with NaN last. Those are quicker to compare.
    bits = ops.elementwise("reinterpret", ops.elementwise("abs", first), dtype="int32")
    if has_window:  # Line by line first, so that the threads share the pass.
        bits = ops.reduce("max", bits, [2, 3] if x.shape[1] != 1 else [3])
    bits = ops.reduce("max", bits, [1, 2] if has_window else [-1])
    largest = ops.elementwise("reinterpret", bits, dtype="float32")
    steps, zero = (127, 128) if bound is None else (255, 0)
    scale = ops.elementwise(
        "multiply", ops.elementwise("maximum", largest, SMALLEST_RANGE), 1 / steps
    )
    values = ops.elementwise("quantize_linear", second, scale, zero, dtype="uint8")
    mean = restored = None
    if sample:
        rows = (sample.rows - offset) / factors
        spans = np.abs(rows).max(None if has_window else 1, keepdims=True)
        mean = steps * (rows / np.maximum(spans, SMALLEST_RANGE)).mean(0)
    if is_image and is_plain:
        restored = ops.elementwise("dequantize_linear", values, scale, zero, dtype="float32")
    return QuantizedInput(values, scale, zero, factors, offset, mean, restored)


def _lower_bound(x: Node) -> float | None:
    """Returns a number that none of the tensor's values is below, where the graph shows one."""
    while x.op in VIEWS:
        x = x.args[0]
    if x.op == "pool" or (x.op == "minimum" and (x.args[1].scalar or 0) > 0):
        inner = _lower_bound(x.args[0])  # These keep a sign, but not always a bound.
        return 0.0 if inner is not None and inner >= 0 else None
    if x.op == "concat":
        bounds = [bound for bound in map(_lower_bound, x.args) if bound is not None]
        return min(bounds) if len(bounds) == len(x.args) else None
    if x.op == "maximum":  # One far below 0 only guards against infinities.
        bound = x.args[1].scalar
        return bound if bound is not None and abs(bound) <= 1 else None
    return _LOWEST_GELU if x.op == "gelu" else None


def _likely_sizes(x: Node) -> Array:
    """Guesses each channel's largest magnitude from the weights of a norm, if `x` ends one."""
    channels = x.shape[-1]

    def constant_of(node: Node, op: str) -> Array | None:
        if node.op != op or (value := node.args[1]).op != "const":
            return None
        is_by_channel = value.size == value.shape[-1] == channels
        return np.abs(value.attrs["value"]).ravel() if is_by_channel else None

    while x.op == "reshape":
        x = x.args[0]
    bias = constant_of(x, "add")
    gain = constant_of(x if bias is None else x.args[0], "multiply")
    if gain is None:
        return np.ones(channels)
    return _NORMED_SIZE * gain + (0 if bias is None else bias)


def _weight_sizes(layer: Node) -> Array:
    """For each input channel, its largest weight as a share of that column's largest."""
    sizes, groups = np.abs(layer.args[1].attrs["value"]), layer.attrs.get("groups", 1)
    sizes = sizes.reshape(-1, *sizes.shape[-2:]).max(0)
    shares = sizes / np.maximum(sizes.max(0), SMALLEST_RANGE)
    return np.asarray(shares.reshape(len(shares), groups, -1).max(2).T.ravel())


def _factors(sizes: Array, layers: Sequence[Node]) -> Array:
    """They leave the input and the weights equally uneven."""
    weights = np.max([_weight_sizes(layer) for layer in layers], axis=0)
    inputs = sizes / max(sizes.max(), SMALLEST_RANGE)
    return np.asarray(np.sqrt(np.maximum(inputs, _QUIETEST) / np.maximum(weights, _QUIETEST)))
