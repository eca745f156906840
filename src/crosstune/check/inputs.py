"""Inputs for checking a model: valid for it, and varied enough to expose a wrong kernel.

What an input may hold follows from the operators that read it. Each input is traced forward
through the operators that only move or convert its values, and the readers at the end decide.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.source import Source, TensorSpec
from crosstune.kernel.types import Shape

# Operators whose result holds values of their first input, and those that mix several inputs.
_MOVES_FIRST = frozenset(
    {"Cast", "CastLike", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"}
    | {"Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_MOVES_SLOTS = {"Where": (1, 2), "Clip": (0,), "Abs": (0,)}
_INDEXED_ON_AXIS = frozenset({"Gather", "GatherElements", "Scatter", "ScatterElements"})
_INDEXED_BY_TUPLE = frozenset({"GatherND", "ScatterND"})
_MASK_NAME = re.compile("mask", re.IGNORECASE)
# Integers of no known purpose stay small and positive, so that they are safe as divisors too.
_PLAIN_INTEGERS = (1, 10)

# A node, and which of its inputs the traced value is.
_Use = tuple[onnx.NodeProto, int]


def sample_inputs(source: Source, seed: int) -> dict[str, NDArray[Any]]:
    """One array for each input, the same for the same seed. Reads no weights."""
    graph = _Uses(source)
    rng = np.random.default_rng(seed)
    return {
        spec.name: np.asarray(_sample(graph, spec, rng)).astype(spec.dtype)
        for spec in source.inputs
    }


def _sample(graph: "_Uses", spec: TensorSpec, rng: np.random.Generator) -> NDArray[Any]:
    if spec.fixed is not None:
        return np.reshape(spec.fixed, spec.shape)
    kind = np.dtype(spec.dtype).kind
    limits = list(graph.index_limits(spec.name))
    if limits:
        largest = np.iinfo(spec.dtype).max if kind in "iu" else 2 if kind == "b" else 2**24
        return rng.integers(0, max(1, min(*limits, largest)), spec.shape)
    if kind == "b" or graph.is_mask(spec):
        return _padding_mask(spec.shape, rng)
    if spec.dtype == "uint8":
        return rng.integers(0, 256, spec.shape)
    if kind in "iu":
        return rng.integers(*_PLAIN_INTEGERS, spec.shape)
    return rng.standard_normal(spec.shape, dtype=np.float32)


def _padding_mask(shape: Shape, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Ones, then zeros over up to a quarter of each row. No row is all padding."""
    if not shape or shape[-1] < 2:
        return np.ones(shape, np.bool_)
    length = shape[-1]
    padded = rng.integers(1, max(1, length // 4), (*shape[:-1], 1), endpoint=True)
    return np.arange(length) < length - padded


class _Uses:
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
            if set(tensor.dims) <= {1} and tensor.data_location != TensorProto.EXTERNAL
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
                elif slot == 0 and node.op_type == "OneHot":
                    yield int(self._scalars.get(node.input[1], 1)) - offset
                elif node.op_type == "Add" and node.output[0] not in seen:
                    # Position tables often reserve their first rows.
                    shift = self._scalars.get(node.input[1 - slot])
                    if shift is not None and shift.is_integer():
                        seen.add(node.output[0])
                        pending.append((node.output[0], offset + int(shift)))

    def is_mask(self, spec: TensorSpec) -> bool:
        uses = list(self._uses(spec.name))
        named = _MASK_NAME.search(spec.name) is not None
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

    def _extent(self, node: onnx.NodeProto) -> int:
        """The smallest axis that the node indexes. Only index 0 is safe on an unknown one."""
        shape = self._shapes.get(node.input[0], ())
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type in _INDEXED_ON_AXIS:
            axes = shape[attributes.get("axis", 0) :][:1]
        else:
            indices = self._shapes.get(node.input[1], ())
            depth = indices[-1] if indices and indices[-1] else len(shape)
            axes = shape[attributes.get("batch_dims", 0) :][:depth]
        return max(1, min(axes, default=1))


def _casts_to_bool(use: _Use) -> bool:
    node, _ = use
    return node.op_type == "Cast" and any(
        attribute.name == "to" and attribute.i == TensorProto.BOOL for attribute in node.attribute
    )


def _moves(use: _Use) -> bool:
    node, slot = use
    if node.op_type in _MOVES_FIRST:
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
