"""Prepares a graph so that ONNX Runtime's sums of bytes cannot saturate.

On x86 without VNNI they do where unsigned inputs meet signed weights. `runtime/exact_session.py`
asks ONNX Runtime to make such weights unsigned, but that misses some:

- weights that are computed or fed, and those of a branch or a loop;
- weights whose dequantisation has several readers;
- all of them, if any operator has signed inputs, since the request is then refused.

For those, this adds nodes that add 128 to the weights and to their zero point.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from crosstune.frontend.walks import nested_nodes, subgraphs
from crosstune.frontend.weights import unshare_signed_bytes


class _Operand(NamedTuple):
    """The places of a quantised tensor and of its zero point among a node's inputs."""

    values: int
    zero_point: int


_LINEAR = _Operand(0, 2), [_Operand(3, 5)]
# For each product of bytes: its input, unless it quantises that itself, and its weights.
_PRODUCTS: dict[str, tuple[_Operand | None, list[_Operand]]] = {
    "MatMulInteger": (_Operand(0, 2), [_Operand(1, 3)]),
    "QLinearMatMul": _LINEAR,
    "QLinearConv": _LINEAR,
    "QGemm": _LINEAR,
    "MatMulIntegerToFloat": (_Operand(0, 4), [_Operand(1, 5)]),
    "QAttention": (_Operand(0, 6), [_Operand(1, 7)]),
    "DynamicQuantizeMatMul": (None, [_Operand(1, 3)]),
    "DynamicQuantizeLSTM": (None, [_Operand(1, 9), _Operand(2, 11)]),
}
_FUSED = "Conv", "Gemm", "MatMul"  # Between dequantisations, these become products of bytes.
_DEQUANTIZED = _Operand(0, 2)


def keep_sums_exact(model: onnx.ModelProto) -> None:
    """Changes the model in place. Its results stay those that the standard defines."""
    nodes = list(nested_nodes(model.graph.node))
    if any(node.op_type in (*_PRODUCTS, "DequantizeLinear") for node in nodes):
        _Rewriter(model, nodes).rewrite(model.graph)
    unshare_signed_bytes(model.graph)


def _signed_values(model: onnx.ModelProto) -> Iterator[str]:
    """The names of those that are known to be int8, also in branches and loops."""
    with contextlib.suppress(onnx.shape_inference.InferenceError):  # ONNX Runtime is less strict.
        model = onnx.shape_inference.infer_shapes(model)
    nested = (inner for node in nested_nodes(model.graph.node) for inner in subgraphs(node))
    for graph in (model.graph, *nested):
        yield from (x.name for x in graph.initializer if x.data_type == TensorProto.INT8)
        values = *graph.input, *graph.value_info, *graph.output
        yield from (x.name for x in values if x.type.tensor_type.elem_type == TensorProto.INT8)


def _name_at(node: onnx.NodeProto, place: int) -> str:
    return node.input[place] if place < len(node.input) else ""


class _Rewriter:
    def __init__(self, model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> None:
        self._numbers = itertools.count()
        self._signed = set(_signed_values(model))
        self._fused_weights = {_name_at(node, 1) for node in nodes if node.op_type in _FUSED}
        self._readers = Counter(name for node in nodes for name in node.input)
        self._readers.update(x.name for x in model.graph.output)
        # The constants that ONNX Runtime makes unsigned by itself.
        self._handled = set[str]()
        if not any(map(self._has_signed_input, nodes)):
            top = model.graph
            self._handled = {"", *(x.name for x in top.initializer)} - {x.name for x in top.input}
            self._handled.update(x.output[0] for x in top.node if x.op_type == "Constant")

    def _is_signed(self, node: onnx.NodeProto, operand: _Operand) -> bool:
        return any(_name_at(node, place) in self._signed for place in operand)

    def _has_signed_input(self, node: onnx.NodeProto) -> bool:
        operand, _ = _PRODUCTS.get(node.op_type, (None, []))
        return operand is not None and self._is_signed(node, operand)

    def _signed_weights(self, node: onnx.NodeProto) -> list[_Operand]:
        """Those that may meet unsigned inputs."""
        weights = []
        if node.op_type == "DequantizeLinear" and node.output[0] in self._fused_weights:
            weights = [_DEQUANTIZED]
        elif node.op_type in _PRODUCTS and not self._has_signed_input(node):
            weights = _PRODUCTS[node.op_type][1]
        return [operand for operand in weights if self._is_signed(node, operand)]

    def _is_handled(self, node: onnx.NodeProto, weights: list[_Operand]) -> bool:
        if node.op_type == "DequantizeLinear" and self._readers[node.output[0]] > 1:
            return False
        return all(_name_at(node, place) in self._handled for x in weights for place in x)

    def rewrite(self, graph: onnx.GraphProto, is_nested: bool = False) -> None:
        additions: dict[int, list[onnx.NodeProto]] = {}
        for number, node in enumerate(graph.node):
            for inner in subgraphs(node):
                self.rewrite(inner, is_nested=True)
            weights = self._signed_weights(node)
            if weights and (is_nested or not self._is_handled(node, weights)):
                additions[number] = [new for x in weights for new in self._made_unsigned(node, x)]
        for number, added in reversed(additions.items()):
            for new in reversed(added):
                graph.node.insert(number, new)

    def _made_unsigned(self, node: onnx.NodeProto, operand: _Operand) -> list[onnx.NodeProto]:
        """Has the node read the operand as uint8, and returns the nodes that must come before."""
        added: list[onnx.NodeProto] = []

        def add(op_type: str, *inputs: str, **attributes: Any) -> str:
            name = f"crosstune:unsigned:{next(self._numbers)}"
            added.append(helper.make_node(op_type, inputs, [name], **attributes))
            return name

        offset = add("Constant", value=numpy_helper.from_array(np.array(128, np.int32)))
        node.input.extend([""] * (operand.zero_point + 1 - len(node.input)))
        for place in operand:
            if node.input[place]:
                shifted = add("Add", add("Cast", node.input[place], to=TensorProto.INT32), offset)
            elif node.op_type == "DequantizeLinear":  # Its zero point has the shape of its scale.
                shifted = add("Expand", offset, add("Shape", node.input[1]))
            else:
                shifted = offset
            node.input[place] = add("Cast", shifted, to=TensorProto.UINT8)
        return added
