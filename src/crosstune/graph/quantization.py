"""Quantises chosen layers of a float32 graph, in the form that a quantised file would have.

Weights get a scale for each column. A convolution's input gets one range, from samples of it. A
dense layer's input gets a scale for each row as the model runs, so no row affects another. Large
embedding tables are stored in bytes too.

Where a few input channels are much larger than the rest, they would take the whole range. So each
channel is first divided by a factor, which its weights are multiplied by (as in SmoothQuant).
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from crosstune.arrays import Array
from crosstune.graph import ops
from crosstune.graph.affine import multiply_add
from crosstune.graph.nodes import VIEWS, Graph, Node, has_weights
from crosstune.kernel.dots import LARGEST_PAIR, pair_sums

_CLIPPINGS = (1.0, 0.85, 0.7, 0.55, 0.4)  # Shares of the sampled range that are tried.
_QUIETEST = 0.02  # A channel counts as at least this share of the largest.
_SMALLEST_TABLE, _SHORTEST_ROW = 1 << 18, 32  # Of an embedding that is worth keeping in bytes.
_LOWEST_GELU = -0.17
_SMALLEST_RANGE = 1e-20


class Sample(NamedTuple):
    """Of a layer's input, by channel."""

    low: Array
    high: Array
    rows: Array  # Some of its pixels or tokens.


def source_of(layer: Node) -> Node:
    """The tensor that is quantised for it. A strided 1x1 convolution reads a slice of that."""
    x = layer.args[0]
    while x.op == "slice" and x.attrs["axis"] < len(x.shape) - 1 == 3:
        x = x.args[0]
    return x


def may_quantize(layer: Node) -> bool:
    return has_weights(layer) and source_of(layer).op != "const"


def quantized(
    graph: Graph, samples: Mapping[Node, Sample], layers: Collection[Node], in_pairs: bool
) -> Graph:
    """`samples` are by `source_of`. `in_pairs` keeps the weights fit for `byte_pairs`."""
    readers: dict[Node, list[Node]] = {}
    for layer in layers:
        readers.setdefault(source_of(layer), []).append(layer)
    inputs: dict[Node, _Input] = {}

    def rule(node: Node, new: Mapping[Node, Node]) -> Node | None:
        result = node.with_args([new[x] for x in node.args])
        if node.op == "gather" and _is_large_table(node.args[0]):
            result = _gathered_from_bytes(result)
        elif node in layers:
            result = inputs[source_of(node)].layer(node, in_pairs)
        if node not in readers:
            return result
        own, is_private = readers[node], _is_private(graph, node, layers)
        if len(node.shape) != 4:
            inputs[node] = _by_rows(node, result, samples[node], own, is_private)
            return result
        inputs[node], whole = _static(result, samples[node], own)
        # A residual sum reads the bytes too, so that the floats are never stored.
        shares = all(
            user.op == "add" or _reaches(graph, user, layers) for user in graph.users[node]
        )
        return whole if shares and node not in graph.outputs and node.op != "input" else result

    return graph.rewrite(rule)


def _is_large_table(x: Node) -> bool:
    is_large = x.op == "const" and x.dtype == "float32" and x.size >= _SMALLEST_TABLE
    return is_large and x.shape[2] >= _SHORTEST_ROW and bool(np.isfinite(x.attrs["value"]).all())


def _gathered_from_bytes(gather: Node) -> Node:
    """Each row of the table has a scale of its own."""
    table, indices = gather.args
    values = table.attrs["value"]
    steps = np.maximum(np.abs(values).max(2, keepdims=True), _SMALLEST_RANGE) / 127
    rows = replace(gather, args=(ops.const(np.rint(values / steps), "int8"), indices), dtype="int8")
    scales = replace(gather, args=(ops.const(steps), indices), shape=(*gather.shape[:2], 1))
    return multiply_add(rows, scales, 0)


def _reaches(graph: Graph, user: Node, layers: Collection[Node]) -> bool:
    return user in layers or (user.op == "slice" and _is_private(graph, user, layers))


def _is_private(graph: Graph, x: Node, layers: Collection[Node]) -> bool:
    return x not in graph.outputs and all(_reaches(graph, user, layers) for user in graph.users[x])


class _Input(NamedTuple):
    """x = values * factors + offset"""

    values: Node
    factors: Array
    offset: float
    mean: Array  # Of the values, in their own steps.

    def layer(self, old: Node, in_pairs: bool) -> Node:
        def sliced(x: Node) -> Node:
            return self.values if x is source_of(old) else ops.viewed_as(x, sliced(x.args[0]))

        original = old.args[1].attrs["value"]
        depth, groups = tuple(range(original.ndim - 1)), old.attrs.get("groups", 1)
        weights = original * _by_filter(self.factors, original, groups)
        steps = np.abs(weights).max(depth, keepdims=True, initial=_SMALLEST_RANGE) / 127
        if in_pairs:  # Rounding may add one to a pair.
            pairs = np.abs(pair_sums(weights)).max(depth, keepdims=True, initial=0)
            steps = np.maximum(steps, pairs / (LARGEST_PAIR - 1))
        rounded = np.rint(weights / steps) * steps
        # What the rounding loses on the mean input is known, and is added back to the sums.
        lost = ((weights - rounded) * _by_filter(self.mean, original, groups)).sum(depth)
        right = ops.const(rounded, steps=steps)
        right = replace(right, attrs={**right.attrs, "correction": lost / steps.ravel()})
        layer = old.with_args([sliced(old.args[0]), right])
        return ops.elementwise(
            "add", layer, ops.const(self.offset * original.sum(depth), "float32")
        )


def _by_filter(channels: Array, weights: Array, groups: int) -> Array:
    """A value for each input channel, shaped to broadcast against the weights."""
    by_group = channels.astype(np.float32).reshape(groups, -1).T
    return by_group if groups == 1 else np.repeat(by_group, weights.shape[-1] // groups, axis=1)


def _weight_sizes(layer: Node) -> Array:
    """For each input channel, its largest weight as a share of that column's largest."""
    sizes, groups = np.abs(layer.args[1].attrs["value"]), layer.attrs.get("groups", 1)
    sizes = sizes.reshape(-1, *sizes.shape[-2:]).max(0)
    shares = sizes / np.maximum(sizes.max(0), _SMALLEST_RANGE)
    return np.asarray(shares.reshape(len(shares), groups, -1).max(2).T.ravel())


def _factors(sizes: Array, layers: Sequence[Node]) -> Array:
    """They leave the input and the weights equally uneven."""
    weights = np.max([_weight_sizes(layer) for layer in layers], axis=0)
    inputs = sizes / max(sizes.max(), _SMALLEST_RANGE)
    return np.asarray(np.sqrt(np.maximum(inputs, _QUIETEST) / np.maximum(weights, _QUIETEST)))


def _static(x: Node, sample: Sample, layers: Sequence[Node]) -> tuple[_Input, Node]:
    """And `x` as those bytes give it."""
    factors = _factors(np.maximum(-sample.low, sample.high), layers)
    low, high = min((sample.low / factors).min(), 0), max((sample.high / factors).max(), 0)
    rows, span = sample.rows / factors, max(high - low, _SMALLEST_RANGE)
    zero = round(-255 * low / span)

    def error(step: float) -> float:
        kept = np.clip(np.rint(rows / step), -zero, 255 - zero) * step
        return float(np.sum(((kept - rows) * factors) ** 2))

    step = min((share * span / 255 for share in _CLIPPINGS), key=error)
    scales, zeros = ops.const(step * factors, "float32"), ops.const(zero, "float32")
    values = ops.elementwise("quantize_linear", x, scales, zeros, dtype="uint8")
    own, whole = (
        ops.elementwise("dequantize_linear", values, scale, zeros, dtype="float32")
        for scale in (ops.const(step, "float32"), scales)
    )
    return _Input(own, factors, 0.0, rows.mean(0) / step), whole


def _by_rows(
    old: Node, x: Node, sample: Sample, layers: Sequence[Node], is_private: bool
) -> _Input:
    """After an activation with a lower bound, all 256 steps lie above that."""
    bound = (
        _LOWEST_GELU if old.op == "gelu" else old.args[1].scalar if old.op == "maximum" else None
    )
    offset = bound or 0.0
    factors = _factors(np.maximum(offset - sample.low, sample.high - offset), layers)
    # Unless it can be stored scaled at no cost, each of the two passes scales it for itself.
    first = multiply_add(x, 1 / factors, -offset / factors)
    is_free = is_private and old.op not in ("input", *VIEWS)
    second = first if is_free else multiply_add(x, 1 / factors, -offset / factors)
    largest = ops.reduce("max", ops.elementwise("abs", first) if bound is None else first, [-1])
    steps, zero = (127, 128) if bound is None else (255, 0)
    scale = ops.elementwise(
        "multiply", ops.elementwise("maximum", largest, _SMALLEST_RANGE), 1 / steps
    )
    values = ops.elementwise("quantize_linear", second, scale, zero, dtype="uint8")
    own = ops.elementwise("dequantize_linear", values, scale, zero, dtype="float32")
    rows = (sample.rows - offset) / factors
    sizes = np.maximum(np.abs(rows).max(1, keepdims=True), _SMALLEST_RANGE)
    return _Input(own, factors, offset, steps * (rows / sizes).mean(0))
