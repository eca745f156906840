"""Finds what cannot be compiled, from a model's graph alone."""

from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import TensorProto

from crosstune.errors import ModelError
from crosstune.frontend.operators import CONVERTERS, quantization, sequences
from crosstune.frontend.refusal import Unsupported
from crosstune.frontend.walks import following, nested_nodes, nodes_behind, reads
from crosstune.frontend.weights import stored_tensors

STANDARD_DOMAINS = ("", "ai.onnx")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CONTROL_FLOW = _names("If Loop Scan")
_VALUE_SHAPED = _names("Compress NonMaxSuppression NonZero Unique")
_QUANTISED_MARKS = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention")
TYPES = {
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
    "For a causal language model on a CPU, leave --shape and --inputs out. Export any other "
    "without past keys and values (use_cache=False).",
)
_UNKNOWN = (
    "has unsupported operators",
    "Export it without them, from the original model and with no runtime's optimiser applied.",
)
_REASONS = {
    _QUANTISED: "its form of quantisation is not compiled",
    _BRANCHING: "it is control flow",
    _CONTAINERS: "it works on a sequence, a map or an optional",
    _STRINGS: "it works on strings",
    _NARROW: "its types are not compiled",
    _UNSIZED: "its shape depends on the data",
    _RANDOM: "it draws random numbers",
    _CACHED: "it keeps a cache that grows",
    _UNKNOWN: "the operator is not compiled",
}

Fault = tuple[str, str]  # A cause and its remedy.


def check_support(model: onnx.ModelProto, label: str) -> None:
    """Raises one error that names everything in the model that cannot be compiled.

    What may turn out constant once the shapes are known is left to the importer.
    """
    graph, found = model.graph, dict[Fault, set[str]]()
    nodes, _ = nodes_behind(graph, [x.name for x in graph.output])
    weights = {tensor.name for tensor in graph.initializer}
    varying = following(nodes, (x.name for x in graph.input if x.name not in weights))
    for node in nodes:
        read = node.input if node.op_type == "If" else reads(node)
        if may_fold(node) and not varying.intersection(read):
            continue
        for inner in nested_nodes([node]):
            if (fault := operator_fault(inner)) and inner.op_type not in sequences.OPERATORS:
                found.setdefault(fault, set()).add(operator_name(inner))
    for fault, name in _type_faults(graph):
        found.setdefault(fault, set()).add(name)
    if caches := [value.name for value in graph.input if is_growing_cache(value)]:
        found[_CACHED] = {caches[0]}
    if found:
        raise refusal(label, found)


def refusal(label: str, found: Mapping[Fault, Iterable[str]]) -> Unsupported:
    causes = " and ".join(
        f"{cause} ({', '.join(sorted(names))})" for (cause, _), names in found.items()
    )
    remedies, reasons = " ".join(fix for _, fix in found), (_REASONS[fault] for fault in found)
    return Unsupported(f"{label}: the model {causes}. {remedies}", " and ".join(reasons))


def is_growing_cache(value: onnx.ValueInfoProto) -> bool:
    """Exporters agree on nothing but the word "past". One of a fixed length is a plain input."""
    dims = value.type.tensor_type.shape.dim
    return len(dims) >= 4 and not dims[-2].HasField("dim_value") and "past" in value.name.lower()


def operator_fault(node: onnx.NodeProto) -> Fault | None:
    op = node.op_type if node.domain in STANDARD_DOMAINS else ""
    if operator_name(node) in CONVERTERS:
        return None
    if any(mark in node.op_type for mark in _QUANTISED_MARKS):
        return _QUANTISED
    if op in _CONTROL_FLOW:
        return _BRANCHING
    if is_random(node):
        return _RANDOM
    if op in _VALUE_SHAPED:
        return _UNSIZED
    return _CONTAINERS if "Sequence" in op or "Optional" in op else _UNKNOWN


def is_random(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def draws_random_numbers(nodes: Iterable[onnx.NodeProto]) -> bool:
    """Or may: a Dropout does in training mode."""
    return any(
        is_random(node) or (node.op_type == "Dropout" and any(node.input[2:]))
        for node in nested_nodes(nodes)
    )


def may_fold(node: onnx.NodeProto) -> bool:
    """Whether an operator with no converter can be worked out where its inputs are constant."""
    return operator_name(node) in _VALUE_SHAPED | {"If"}


def result_types(node: onnx.NodeProto) -> set[int]:
    """ONNX's codes for the types that it converts to."""
    name = {"Cast": "to", "QuantizeLinear": "output_dtype"}.get(node.op_type)
    return {x.i for x in node.attribute if x.name == name and x.i}


def type_fault(code: int) -> tuple[Fault, str]:
    known = code in TensorProto.DataType.values()
    name = TensorProto.DataType.Name(code).lower() if known else f"type {code}"
    return _STRINGS if code == TensorProto.STRING else _NARROW, name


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
    return types.union(*map(result_types, graph.node))


def _type_faults(graph: onnx.GraphProto) -> Iterator[tuple[Fault, str]]:
    for value in (*graph.input, *graph.output):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            yield _CONTAINERS, value.name
    if graph.sparse_initializer:
        yield _NARROW, "sparse weights"
    yield from map(type_fault, sorted(_tensor_types(graph) - TYPES))


def check_order(graph: onnx.GraphProto, label: str) -> None:
    defined = {"", *(value.name for value in graph.input), *(t.name for t in graph.initializer)}
    defined.update(sparse.values.name for sparse in graph.sparse_initializer)

    def require(names: Iterable[str], reader: str) -> None:
        for name in names:
            if name not in defined:
                raise ModelError(
                    f"{label}: {reader} reads {name}, which nothing before it produces. "
                    "The graph is damaged: export it again."
                )

    for node in graph.node:
        require(reads(node), describe_node(node))
        defined.update(node.output)
    require((value.name for value in graph.output), "the graph's output")


def operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def describe_node(node: onnx.NodeProto) -> str:
    """The node as a message names it. Many exporters leave nodes unnamed."""
    if node.name:
        return f"node {node.name} ({node.op_type})"
    return f"the {node.op_type} node that produces {', '.join(node.output)}"
