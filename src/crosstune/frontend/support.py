"""Refuses the models that cannot be compiled, from their graph alone."""

from collections.abc import Iterable, Iterator

import onnx
from onnx import TensorProto

from crosstune.errors import ModelError
from crosstune.frontend.operators import CONVERTERS, quantization
from crosstune.frontend.weights import stored_tensors

STANDARD_DOMAINS = ("", "ai.onnx")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CONTROL_FLOW = _names("If Loop Scan")
_VALUE_SHAPED = _names("Compress NonMaxSuppression NonZero Unique")
_QUANTISED_MARKS = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention")
_TYPES = {
    getattr(TensorProto, name)
    for name in _names(
        "FLOAT FLOAT16 BFLOAT16 DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
    )
}

_QUANTISED = (
    "has a form of quantisation that is not supported",
    "Export it with 8-bit QuantizeLinear and DequantizeLinear, or in float32.",
)
_BRANCHING = ("has control flow", "Export it by tracing, with fixed shapes and no cache branch.")
_CONTAINERS = ("uses sequences, maps or optionals", "Export it with plain tensors only.")
_STRINGS = ("uses strings", "Export it without its tokeniser or labels, with numeric tensors only.")
_NARROW = (
    "has types that are not supported",
    "Export it in float32, a half type or 8-bit integers.",
)
_UNSIZED = (
    "has shapes that depend on its input's values",
    "Export it without that step, and do the step on the outputs.",
)
_RANDOM = ("draws random numbers", "Pass them in as an input, so that a result can be checked.")
_CACHED = (
    "keeps a cache that grows from call to call",
    "Export it without past keys and values (use_cache=False), and pad the input to one length.",
)
_UNKNOWN = (
    "has unsupported operators",
    "Export it without them, from the original model and with no runtime's optimiser applied.",
)


def check_support(model: onnx.ModelProto, label: str) -> None:
    """Raises one error that names everything in the model that cannot be compiled."""
    found: dict[tuple[str, str], set[str]] = {}
    for graph in _graphs(model.graph):
        for refusal, name in (*_operator_faults(graph), *_type_faults(graph)):
            found.setdefault(refusal, set()).add(name)
    if caches := [value.name for value in model.graph.input if _is_growing_cache(value)]:
        found[_CACHED] = {caches[0]}
    if found:
        causes = " and ".join(
            f"{cause} ({', '.join(sorted(names))})" for (cause, _), names in found.items()
        )
        raise ModelError(f"{label}: the model {causes}. {' '.join(fix for _, fix in found)}")
    _check_order(model.graph, label)


def _is_growing_cache(value: onnx.ValueInfoProto) -> bool:
    """Exporters agree on nothing but the word "past". One of a fixed length is a plain input."""
    dims = value.type.tensor_type.shape.dim
    return len(dims) >= 4 and not dims[-2].HasField("dim_value") and "past" in value.name.lower()


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _graphs(inner)


def _operator_faults(graph: onnx.GraphProto) -> Iterator[tuple[tuple[str, str], str]]:
    for node in graph.node:
        op = node.op_type
        standard = node.domain in STANDARD_DOMAINS
        if (name := operator_name(node)) in CONVERTERS:
            continue
        if any(mark in op for mark in _QUANTISED_MARKS):
            yield _QUANTISED, name
        elif standard and op in _CONTROL_FLOW:
            yield _BRANCHING, name
        elif standard and (op.startswith("Random") or op in ("Bernoulli", "Multinomial")):
            yield _RANDOM, name
        elif standard and op in _VALUE_SHAPED:
            yield _UNSIZED, name
        elif standard and ("Sequence" in op or "Optional" in op):
            yield _CONTAINERS, name
        else:
            yield _UNKNOWN, name


def precision_of(graph: onnx.GraphProto) -> str:
    """int8 if it is quantised anywhere, and else the half type of any of its tensors."""
    if any(operator_name(node) in quantization.CONVERTERS for node in graph.node):
        return "int8"
    halves = {TensorProto.BFLOAT16: "bfloat16", TensorProto.FLOAT16: "float16"}
    return next((name for code, name in halves.items() if code in _tensor_types(graph)), "float32")


def _tensor_types(graph: onnx.GraphProto) -> set[int]:
    """ONNX's codes for those of its inputs, outputs, weights and casts."""
    types = {tensor.data_type for tensor in stored_tensors(graph)}
    ends = (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    types.update(filter(None, ends))
    for node in graph.node:
        name = {"Cast": "to", "QuantizeLinear": "output_dtype"}.get(node.op_type)
        types.update(x.i for x in node.attribute if x.name == name and x.i)
    return types


def _type_faults(graph: onnx.GraphProto) -> Iterator[tuple[tuple[str, str], str]]:
    for value in (*graph.input, *graph.output):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            yield _CONTAINERS, value.name
    if graph.sparse_initializer:
        yield _NARROW, "sparse weights"
    for code in sorted(_tensor_types(graph) - _TYPES):
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else f"type {code}"
        yield _STRINGS if code == TensorProto.STRING else _NARROW, name


def _check_order(graph: onnx.GraphProto, label: str) -> None:
    defined = {"", *(value.name for value in graph.input), *(t.name for t in graph.initializer)}

    def require(names: Iterable[str], reader: str) -> None:
        for name in names:
            if name not in defined:
                raise ModelError(
                    f"{label}: {reader} reads {name}, which nothing before it produces. "
                    "The graph is damaged or unsorted: export it again."
                )

    for node in graph.node:
        require(node.input, describe_node(node))
        defined.update(node.output)
    require((value.name for value in graph.output), "the graph's output")


def operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def describe_node(node: onnx.NodeProto) -> str:
    """The node as a message names it. Many exporters leave nodes unnamed."""
    if node.name:
        return f"node {node.name} ({node.op_type})"
    return f"the {node.op_type} node that produces {', '.join(node.output)}"
