"""A model's outputs as the standard defines them, computed in float64, one node at a time.

It shares no code with the converters, or it would share their faults. ONNX's evaluator takes each
node. ONNX Runtime takes, in float32, those that the evaluator lacks or would spend minutes on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference.op_run import OpRun

from crosstune.arrays import Array
from crosstune.check.reference import Feed, open_evaluator, open_session, part_of
from crosstune.frontend.source import Source
from crosstune.frontend.weights import load_tensor

# These follow from the very bits of a float32, or have inputs that the evaluator ignores.
_BY_RUNTIME = frozenset({"BitCast", "Range", "GRU", "LSTM", "RNN"})
_SCALED = ("Resize", "Upsample")  # Their sizes follow from scales in float32.
# The evaluator loops in Python over these operators' elements.
_SLOW = frozenset(
    {"AffineGrid", "AveragePool", "Col2Im", "ConvTranspose", "DeformConv", "GridSample", "LRN"}
    | {"LpPool", "MaxPool", "MaxUnpool", "RoiAlign", "ScatterElements", "ScatterND", *_SCALED}
)
_MOST_LOOPED = 1 << 14


class Conv(OpRun):
    """One tap at a time. The evaluator's own copies the input once for each tap."""

    def _run(self, x: Array, w: Array, bias: Array | None = None, **given: Any) -> tuple[Array]:
        rank, groups, mode = x.ndim - 2, given["group"], given["auto_pad"]
        strides, dilations = (
            np.array(given[name] or [1] * rank) for name in ("strides", "dilations")
        )
        extents, spans = np.array(x.shape[2:]), (np.array(w.shape[2:]) - 1) * dilations + 1
        pads = np.reshape(given["pads"] or [0] * 2 * rank, (2, rank))
        if mode.startswith("SAME"):
            total = np.maximum((extents - 1) // strides * strides + spans - extents, 0)
            pads = np.array([total // 2, total - total // 2])[:: 1 if mode == "SAME_UPPER" else -1]
        stops = (extents + pads.sum(axis=0) - spans) // strides + 1
        x = np.pad(x, [(0, 0), (0, 0), *pads.T])
        y = np.zeros((len(x), groups, len(w) // groups, stops.prod()), x.dtype)
        for tap in np.ndindex(w.shape[2:]):
            seen = x[:, :, *map(slice, tap * dilations, tap * dilations + stops * strides, strides)]
            filters = w[:, :, *tap].reshape(groups, -1, w.shape[1])
            y += np.ascontiguousarray(filters) @ seen.reshape(len(x), groups, w.shape[1], -1)
        y = y.reshape(len(x), len(w), *stops)
        return (y if bias is None else y + bias.reshape(-1, *[1] * rank),)


class Clip(OpRun):
    """The evaluator's own has no bound where one is absent."""

    def _run(self, x: Array, *bounds: Array | None, **attributes: Any) -> tuple[Array]:
        limits = np.finfo(np.float32) if x.dtype.kind == "f" else np.iinfo(x.dtype)
        low, high = (*bounds, None, None)[:2]
        low = attributes.get("min", limits.min) if low is None else low
        high = attributes.get("max", limits.max) if high is None else high
        return (np.asarray(np.minimum(np.maximum(x, low), high), x.dtype),)


class LayerNormalization(OpRun):
    """The evaluator's own works in float32."""

    def _run(
        self, x: Array, scale: Array, bias: Array | None = None, **given: Any
    ) -> tuple[Array, ...]:
        axes = tuple(range(given["axis"] % x.ndim, x.ndim))
        mean = x.mean(axes, keepdims=True)
        inverse = (x.var(axes, keepdims=True) + given["epsilon"]) ** -0.5
        return (x - mean) * inverse * scale + (0 if bias is None else bias), mean, inverse


def evaluate(source: Source, inputs: Feed) -> list[Array]:
    """The outputs, rounded to float32 only at the end."""
    model, values = part_of(source), dict(inputs)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    last_use = {name: n for n, node in enumerate(model.graph.node) for name in node.input}
    varying = set(inputs)
    for number, node in enumerate(model.graph.node):
        names = list(dict.fromkeys(filter(None, node.input)))
        feed = {
            x: values[x] if x in values else load_tensor(weights[x], source.path.parent)
            for x in names
        }
        if wide := bool(varying.intersection(names)):  # Constants are what float32 makes of them.
            varying.update(node.output)
        values.update(
            zip(filter(None, node.output), _results(model, node, feed, wide), strict=True)
        )
        for name in names:
            if last_use[name] == number and name not in source.output_names:
                values.pop(name, None)
    for name in weights.keys() & source.output_names:
        values[name] = load_tensor(weights[name], source.path.parent)
    return [_as(np.float32, values[name]) for name in source.output_names]


def _as(dtype: type, array: Array) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array


def _results(
    model: onnx.ModelProto, node: onnx.NodeProto, feed: Feed, wide: bool
) -> Sequence[Array]:
    def by_evaluator() -> list[Array]:
        names = feed if node.op_type not in _SCALED else node.input[:1]
        widened = {**feed, **{name: _as(np.float64, feed[name]) for name in names if wide}}
        alone = _alone(model, node, widened)
        attributes = alone.graph.node[0].attribute
        if wide and node.op_type == "GroupNormalization":  # It casts to float32 unless told.
            attributes.append(helper.make_attribute("stash_type", onnx.TensorProto.DOUBLE))
        if node.op_type == "BatchNormalization":  # For older opsets, it would train.
            alone.opset_import[0].CopyFrom(helper.make_opsetid("", 15))
            del alone.opset_import[1:]
        return open_evaluator(alone, [Clip, Conv, LayerNormalization])(widened)

    def by_runtime() -> list[Array]:
        narrow = {name: _as(np.float32, x) for name, x in feed.items()}
        return open_session(_alone(model, node, narrow).SerializeToString(), 1, False)(narrow)

    slow = node.op_type in _SLOW and max(x.size for x in feed.values()) > _MOST_LOOPED
    first, second = (
        (by_runtime, by_evaluator)
        if slow or node.op_type in _BY_RUNTIME
        else (by_evaluator, by_runtime)
    )
    with contextlib.suppress(Exception):  # Neither's exceptions have a common base.
        return first()
    return second()


def _alone(model: onnx.ModelProto, node: onnx.NodeProto, feed: Feed) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], "node", inputs, outputs)
    return helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=max(4, model.ir_version)
    )
