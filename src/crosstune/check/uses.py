"""What a model uses each input for, and so which values it may hold.

An input is traced forward through the operators that only move or convert its values, and the
readers at the end decide.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.source import Source, TensorSpec
from crosstune.frontend.support import TYPES
from crosstune.kernel.types import Shape

# Operators whose result holds values of their first input, and those that mix several inputs.
MOVES_FIRST = frozenset(
    {"Cast", "CastLike", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"}
    | {"Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_MOVES_SLOTS = {"Where": (1, 2), "Clip": (0,), "Abs": (0,)}
_INDEXED_ON_AXIS = frozenset({"Gather", "GatherElements", "Scatter", "ScatterElements"})
_INDEXED_BY_TUPLE = frozenset({"GatherND", "ScatterND"})
# By operator and input: the input, and the axis of it, that the value is an index into.
_INDEXES = {
    ("EmbedLayerNormalization", 0): (2, 0),
    ("EmbedLayerNormalization", 1): (4, 0),
    ("EmbedLayerNormalization", 8): (3, 0),
    ("NegativeLogLikelihoodLoss", 1): (0, 1),
    ("RoiAlign", 2): (0, 0),
    ("RotaryEmbedding", 3): (1, 0),
    ("SoftmaxCrossEntropyLoss", 1): (0, 1),
}
_MICROSOFT = "com.microsoft"
_COMPARISONS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
_MASK_NAME = re.compile("mask", re.IGNORECASE)

# A node, and which of its inputs the traced value is.
_Use = tuple[onnx.NodeProto, int]


class InputUses:
    """Who reads each value, and the shapes and scalar constants that are known."""

    def __init__(self, source: Source) -> None:
        model = read_skeleton(source.path, source.name)
        graph = model.graph
        self._readers: dict[str, list[_Use]] = defaultdict(list)
        for node in graph.node:
            for slot, name in enumerate(node.input):
                self._readers[name].append((node, slot))
        tensors = {tensor.name: tensor for tensor in graph.initializer} | {
            node.output[0]: node.attribute[0].t
            for node in graph.node
            if node.op_type == "Constant" and node.attribute[0].HasField("t")
        }
        self._scalars = {
            name: float(numpy_helper.to_array(tensor).item())
            for name, tensor in tensors.items()
            if set(tensor.dims) <= {1}
            and tensor.data_location != TensorProto.EXTERNAL
            and tensor.data_type in TYPES
        }
        self._shapes = _inferred_shapes(model, source) | {
            name: tuple(tensor.dims) for name, tensor in tensors.items()
        }

    def index_limits(self, name: str) -> Iterator[int]:
        """For each table that the value indexes, the bound that the value must stay under."""
        pending, seen = [(name, 0)], {name}
        while pending:
            value, offset = pending.pop()
            for node, slot in self._uses(value):
                if slot == 1 and node.op_type in _INDEXED_ON_AXIS | _INDEXED_BY_TUPLE:
                    yield self._extent(node) - offset
                elif (node.op_type, slot) in _INDEXES:
                    yield self._size(node, *_INDEXES[node.op_type, slot]) - offset
                elif (node.op_type, slot) == ("TensorScatter", 2):
                    axis = _attribute(node, "axis", -2)
                    yield self._size(node, 0, axis) - self._size(node, 1, axis) + 1 - offset
                elif slot == 0 and node.op_type == "OneHot":
                    yield int(self._scalars.get(node.input[1], 1)) - offset
                elif node.op_type == "Add" and node.output[0] not in seen:
                    # Position tables often reserve their first rows.
                    shift = self._scalars.get(node.input[1 - slot])
                    if shift is not None and shift.is_integer():
                        seen.add(node.output[0])
                        pending.append((node.output[0], offset + int(shift)))

    def length_limits(self, spec: TensorSpec) -> Iterator[int]:
        """For each sequence that the value is the length of, how long that can be."""
        for node, slot in self._uses(spec.name):
            use = node.op_type, slot
            if use in (("LSTM", 4), ("GRU", 4), ("RNN", 4)):
                yield self._size(node, 0, _attribute(node, "layout", 0))
            elif use == ("ReverseSequence", 1):
                yield self._size(node, 0, _attribute(node, "time_axis", 0))
            elif use == ("Attention", 6) and node.domain != _MICROSOFT:
                yield self._size(node, 1, -2)
            elif _is_fused_mask(node, slot) and len(spec.shape) == 1:
                yield self._size(node, 0, 1)
            elif node.op_type in _COMPARISONS and len(spec.shape) < 2:  # With 0, 1, 2, ...
                yield from (n for n in self._shapes.get(node.input[1 - slot], ())[-1:] if n > 1)

    def has_starts(self, spec: TensorSpec) -> bool:
        """Whether it is Microsoft's mask of each sequence's end, followed by each one's start."""
        uses = (use for use in self._uses(spec.name) if _is_fused_mask(*use))
        return any(spec.shape == (2 * self._size(node, 0, 0),) for node, _ in uses)

    def is_mask(self, spec: TensorSpec) -> bool:
        uses = list(self._uses(spec.name))
        named = bool(_MASK_NAME.search(spec.name)) or any(_is_fused_mask(*use) for use in uses)
        if np.dtype(spec.dtype).kind != "f":
            return named or any(map(self._tests_truth, uses))
        # Real data is also compared and inverted, so a float needs more evidence than one such use.
        readers = [use for use in uses if use[0].op_type not in ("Shape", "Size")]
        if named:
            return not any(node.op_type in ("Conv", "MatMul", "Gemm") for node, _ in readers)
        return any(map(self._feeds_penalty, readers)) or (
            bool(readers) and all(map(_casts_to_bool, readers))
        )

    def _tests_truth(self, use: _Use) -> bool:
        node, slot = use
        if node.op_type == "Equal":
            return self._scalars.get(node.input[1 - slot]) in (0, 1)
        return self._inverts(use) or _casts_to_bool(use)

    def _inverts(self, use: _Use) -> bool:
        node, slot = use
        return node.op_type == "Sub" and slot == 1 and self._scalars.get(node.input[0]) == 1

    def _feeds_penalty(self, use: _Use) -> bool:
        """Whether this use begins `(1 - mask) * -10000`, which attention adds to its scores."""
        return self._inverts(use) and any(
            _casts_to_bool((node, slot))
            or (node.op_type == "Mul" and self._scalars.get(node.input[1 - slot], 0) <= -1e3)
            for node, slot in self._uses(use[0].output[0])
        )

    def _uses(self, name: str) -> Iterator[_Use]:
        """The readers of the value and of its copies, leaving out those that only copy it."""
        pending, seen = [name], {name}
        while pending:
            for use in self._readers[pending.pop()]:
                if not _moves(use):
                    yield use
                    continue
                copies = [output for output in use[0].output if output not in seen]
                seen.update(copies)
                pending.extend(copies)

    def _size(self, node: onnx.NodeProto, slot: int, axis: int) -> int:
        """Of an axis of one of the node's inputs. An unknown one counts as 1."""
        shape = self._shapes.get(node.input[slot], ())
        return max(1, shape[axis]) if -len(shape) <= axis < len(shape) else 1

    def _extent(self, node: onnx.NodeProto) -> int:
        """The smallest axis that the node indexes. Only index 0 is safe on an unknown one."""
        shape = self._shapes.get(node.input[0], ())
        if node.op_type in _INDEXED_ON_AXIS:
            axes = shape[_attribute(node, "axis", 0) :][:1]
        else:
            indices = self._shapes.get(node.input[1], ())
            depth = indices[-1] if indices and indices[-1] else len(shape)
            axes = shape[_attribute(node, "batch_dims", 0) :][:depth]
        return max(1, min(axes, default=1))


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _is_fused_mask(node: onnx.NodeProto, slot: int) -> bool:
    masks = ("Attention", 3), ("EmbedLayerNormalization", 7)
    return node.domain == _MICROSOFT and (node.op_type, slot) in masks


def _casts_to_bool(use: _Use) -> bool:
    node, _ = use
    return node.op_type == "Cast" and any(
        attribute.name == "to" and attribute.i == TensorProto.BOOL for attribute in node.attribute
    )


def _moves(use: _Use) -> bool:
    node, slot = use
    if node.op_type in MOVES_FIRST:
        return slot == 0 and not _casts_to_bool(use)
    return node.op_type == "Concat" or slot in _MOVES_SLOTS.get(node.op_type, ())


def _inferred_shapes(model: onnx.ModelProto, source: Source) -> dict[str, Shape]:
    """The shapes of inputs and intermediate values, with 0 for an unknown dimension."""
    specs = {spec.name: spec for spec in source.inputs}
    for value in model.graph.input:
        if spec := specs.get(value.name):
            dtype = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(dtype, spec.shape))
    del model.graph.value_info[:]
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except onnx.shape_inference.InferenceError:
        # The importer reports what is wrong with such a graph, and names the node.
        graph = model.graph
    return {
        value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
