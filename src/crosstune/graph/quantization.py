"""Quantises chosen layers of a float32 graph, in the form that a quantised file would have.

Weights get a scale for each column, and large embedding tables one for each row.
`quantized_inputs` says how a layer's input becomes bytes.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from crosstune.arrays import Array
from crosstune.graph import ops
from crosstune.graph.affine import multiply_add
from crosstune.graph.nodes import Graph, Node, has_weights
from crosstune.graph.quantized_inputs import (
    SMALLEST_RANGE,
    QuantizedInput,
    Sample,
    in_fixed_range,
    scaled_at_run_time,
)
from crosstune.kernel.dots import LARGEST_PAIR, pair_sums

_SMALLEST_TABLE, _SHORTEST_ROW = 1 << 18, 32  # Of an embedding that is worth keeping in bytes.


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
    """Returns the graph with those layers in int8.

    `samples` are by `source_of`, and a tensor needs none. `in_pairs` keeps the weights fit for
    `byte_pairs`.
    """
    readers: dict[Node, list[Node]] = {}
    for layer in layers:
        readers.setdefault(source_of(layer), []).append(layer)
    inputs: dict[Node, QuantizedInput] = {}

    def rule(node: Node, new: Mapping[Node, Node]) -> Node | None:
        result = node.with_args([new[x] for x in node.args])
        if node.op == "gather" and _is_large_table(node.args[0]):
            result = _gathered_from_bytes(result)
        elif node in layers:
            result = _quantized_layer(node, inputs[source_of(node)], in_pairs)
        if node not in readers:
            return result
        sample = samples.get(node)
        if len(node.shape) == 4 and sample and sample.may_fix_range:
            inputs[node] = in_fixed_range(result, sample, readers[node])
        else:
            is_private = _is_private(graph, node, layers)
            inputs[node] = scaled_at_run_time(node, result, sample, readers[node], is_private)
        # A residual sum reads the bytes too, so that the floats are never stored.
        shares = all(
            user.op == "add" or _reaches(graph, user, layers) for user in graph.users[node]
        )
        is_inner = node not in graph.outputs and node.op != "input"
        return (inputs[node].restored if shares and is_inner else None) or result

    return graph.rewrite(rule)


def _is_large_table(x: Node) -> bool:
    is_large = x.op == "const" and x.dtype == "float32" and x.size >= _SMALLEST_TABLE
    return is_large and x.shape[2] >= _SHORTEST_ROW and bool(np.isfinite(x.attrs["value"]).all())


def _gathered_from_bytes(gather: Node) -> Node:
    """Each row of the table has a scale of its own."""
    table, indices = gather.args
    values = table.attrs["value"]
    steps = np.maximum(np.abs(values).max(2, keepdims=True), SMALLEST_RANGE) / 127
    rows = replace(gather, args=(ops.const(np.rint(values / steps), "int8"), indices), dtype="int8")
    scales = replace(gather, args=(ops.const(steps), indices), shape=(*gather.shape[:2], 1))
    return multiply_add(rows, scales, 0)


def _reaches(graph: Graph, user: Node, layers: Collection[Node]) -> bool:
    return user in layers or (user.op == "slice" and _is_private(graph, user, layers))


def _is_private(graph: Graph, x: Node, layers: Collection[Node]) -> bool:
    return x not in graph.outputs and all(_reaches(graph, user, layers) for user in graph.users[x])


def _quantized_layer(old: Node, x: QuantizedInput, in_pairs: bool) -> Node:
    def sliced(node: Node, whole: Node) -> Node:
        """Returns the part of `whole` that `node` is of the layer's source."""
        if node is source_of(old) or whole.size == 1:
            return whole
        inner = sliced(node.args[0], whole)
        return inner if inner.shape[node.attrs["axis"]] == 1 else ops.viewed_as(node, inner)

    original = old.args[1].attrs["value"]
    depth, groups = tuple(range(original.ndim - 1)), old.attrs.get("groups", 1)
    weights = original * _by_filter(x.factors, original, groups)
    steps = np.abs(weights).max(depth, keepdims=True, initial=SMALLEST_RANGE) / 127
    if in_pairs:  # Rounding may add one to a pair, or two if it keeps a column's sum.
        pairs = np.abs(pair_sums(weights)).max(depth, keepdims=True, initial=0)
        steps = np.maximum(steps, pairs / (LARGEST_PAIR - (2 if x.mean is None else 1)))
    if x.mean is None:
        right = ops.const(_rounded_keeping_sums(weights / steps) * steps, steps=steps)
    else:
        rounded = np.rint(weights / steps) * steps
        # What the rounding loses on the mean input is known, and is added back to the sums.
        lost = ((weights - rounded) * _by_filter(x.mean, original, groups)).sum(depth)
        right = ops.const(rounded, steps=steps)
        right = replace(right, attrs={**right.attrs, "correction": lost / steps.ravel()})
    values, scale = (sliced(old.args[0], whole) for whole in (x.values, x.scale))
    left = ops.elementwise("dequantize_linear", values, scale, x.zero, dtype="float32")
    layer = old.with_args([left, right])
    if not x.offset:
        return layer
    return ops.elementwise("add", layer, ops.const(x.offset * original.sum(depth), "float32"))


def _rounded_keeping_sums(weights: Array) -> Array:
    """Rounds to whole numbers within 127, so that each column's errors add up to about 0.

    Activations mostly share a sign, so errors that lean one way would add up in the product. The
    weights that lie nearest to a tie are the ones that go the other way.
    """
    columns = np.ascontiguousarray(weights.reshape(-1, weights.shape[-1]).T)
    rounded = np.rint(columns)
    errors = columns - rounded
    missing = np.rint(errors.sum(1, keepdims=True))
    leaning = errors * np.sign(missing)
    count = np.abs(missing).astype(np.intp)
    least = np.take_along_axis(np.sort(leaning), -np.maximum(count, 1), 1)
    # Among equal weights, only as many move as are needed.
    above, level = leaning > least, leaning == least
    moved = above | (level & (level.cumsum(1, np.int32) <= count - above.sum(1, keepdims=True)))
    rounded += np.sign(missing) * moved
    return np.asarray(rounded.clip(-127, 127).T.reshape(weights.shape))


def _by_filter(channels: Array, weights: Array, groups: int) -> Array:
    """A value for each input channel, shaped to broadcast against the weights."""
    by_group = channels.astype(np.float32).reshape(groups, -1).T
    return by_group if groups == 1 else np.repeat(by_group, weights.shape[-1] // groups, axis=1)
