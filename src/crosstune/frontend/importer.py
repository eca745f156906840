"""Converts a checked ONNX model into our graph, one node at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from crosstune.dtypes import BYTES, PRECISIONS, loaded_as
from crosstune.errors import ModelError, UsageError
from crosstune.frontend.operators import CONVERTERS, definitions, quantization, shape_arithmetic
from crosstune.frontend.operators.call import Call
from crosstune.frontend.operators.tensor import Tensor, constant
from crosstune.frontend.refusal import Refusal
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.source import Source
from crosstune.frontend.support import STANDARD_DOMAINS, describe_node, operator_name
from crosstune.frontend.weights import load_tensor
from crosstune.graph.mixer import Mixer
from crosstune.graph.network import Network
from crosstune.graph.nodes import Graph, Node
from crosstune.records.types import Device
from crosstune.sizes import Constraint, Undecided

# Shape arithmetic has to be a constant by the time that an operator reads it. These converters
# make constants of constants. For the others, ONNX's evaluator does, which is slower.
_FOLD_THEMSELVES = """
    Add Cast Clip Concat DequantizeLinear Div Equal Gather Identity Mod Mul Pow ReduceL2 ReduceMean
    Reshape Shape Slice Sqrt Squeeze Sub Transpose Unsqueeze Where
"""
_HALVES = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}
_ANY_CPU = Device("")
_FOLDING = frozenset(_FOLD_THEMSELVES.split())


class NeedsFixedSizes(ModelError):
    def __init__(self, label: str, what: str, cause: Exception) -> None:
        super().__init__(
            f"{label}: {what} does not work over these ranges. Make the sizes that reach it fixed, "
            "or list them, as in --shape NAME=1x32,1x64."
        )
        self.constraint = cause if isinstance(cause, Constraint) else None


def within_its_limits(source: Source) -> Source:
    """With its ranges cut down to the sizes that the model works at, such as multiples of 16."""
    while ranges := source.ranges:
        try:
            import_graph(source)
            break
        except NeedsFixedSizes as error:
            if not (narrower := error.constraint and ranges.within(error.constraint)):
                raise
            source = source.with_ranges(narrower)
    return source


def import_mixer(source: Source, device: Device) -> Mixer:
    if source.precision == "int8" and device.kind == "gpu":
        raise ModelError(
            f"{source.name}: the model is quantised, which only a CPU takes. For a GPU, export it "
            "in float32 or float16."
        )
    graph, halves = import_graph(source), {}
    if source.precision != "float32":
        declared = read_skeleton(source.path, source.name).graph.output
        halves = {x.name: _HALVES.get(x.type.tensor_type.elem_type) for x in declared}
    outputs = zip(source.output_names, graph.outputs, strict=True)
    try:
        mixer = Mixer(graph, device, [halves.get(name) or x.dtype for name, x in outputs])
        mixer.plain  # noqa: B018  Whatever cannot be lowered is refused here.
    except ModelError as error:
        raise ModelError(f"{source.name}: {error}") from None
    except (Constraint, Undecided) as error:
        raise NeedsFixedSizes(source.name, "the model", error) from error
    return mixer


def import_network(source: Source, device: Device = _ANY_CPU) -> Network:
    """The model as calls of kernels, with no layer narrower than the file makes it be."""
    return import_mixer(source, device).plain


def lowest_precision(source: Source, device: Device, asked: str | None) -> str:
    """That its layers may have. By default it is the file's own."""
    if asked not in (None, *PRECISIONS):
        raise UsageError(f"Unknown precision {asked!r}. Use one of {', '.join(PRECISIONS)}.")
    if source.precision == "int8" and asked not in (None, "int8"):
        raise UsageError(f"{source.name} is quantised, and runs as it is. Leave --precision out.")
    if device.kind == "gpu" and asked == "int8":
        raise UsageError("int8 is for CPUs. On a GPU, use float16, bfloat16 or tf32.")
    is_narrow = asked not in (None, "float32") or source.precision == "bfloat16"
    if device.kind == "gpu" and is_narrow and not device.has_tensor_cores:
        raise UsageError(
            f"{asked or source.precision} needs a GPU of sm_80 or later, and {device.name} is "
            f"{device.isa}. Use float32."
        )
    return asked or source.precision


def import_uniform(source: Source, device: Device, precision: str | None) -> Network:
    """With every layer in the lowest precision. Quantising them is `tune`'s, which has samples."""
    lowest = lowest_precision(source, device, precision)
    if lowest == "int8" != source.precision:
        raise UsageError("Only `tune` can quantise a model. Name a quantised file here.")
    mixer = import_mixer(source, device)
    return mixer.plain if lowest == "int8" else mixer.uniform(lowest)


def import_graph(source: Source) -> Graph:
    """Its outputs are `source.output_names`, which may name any of the model's values."""
    model = read_skeleton(source.path, source.name)
    opset = next((x.version for x in model.opset_import if x.domain in STANDARD_DOMAINS), 1)
    nodes, needed = nodes_behind(model.graph, source.output_names)
    values = {x.name: _weight(source, x) for x in model.graph.initializer if x.name in needed}
    shapes = source.ranges.shapes if source.ranges else [x.shape for x in source.inputs]
    for number, (spec, shape) in enumerate(zip(source.inputs, shapes, strict=True)):
        attrs = {"number": number, "stored": spec.dtype}
        values[spec.name] = Tensor(Node("input", (), shape, loaded_as(spec.dtype), attrs))
        if spec.fixed is not None:
            values[spec.name] = constant(np.reshape(spec.fixed, spec.shape), spec.dtype)

    def convert(c: Call) -> Sequence[Tensor]:
        if c.node.op_type == "Constant" and c.node.attribute[0].HasField("t"):
            return [_weight(source, c.node.attribute[0].t)]
        return _convert(c)

    for node in nodes:
        inputs = [values[name] if name else None for name in node.input]
        try:
            values.update(
                zip(node.output, convert(Call(node, inputs, opset, convert)), strict=False)
            )
        except (ModelError, MemoryError):
            raise
        except (Constraint, Undecided) as error:
            raise NeedsFixedSizes(source.name, describe_node(node), error) from error
        except Exception as error:  # A malformed node trips a converter up in any way.
            own = isinstance(error, Refusal)
            reason = (
                error if own else "its inputs or its attributes are not valid for this operator"
            )
            raise ModelError(
                f"{source.name}: {describe_node(node)} cannot be imported: {reason}. Check the "
                "input shapes, or export the model without this form of the operator."
            ) from error
    if wide := [name for name in source.output_names if _is_float64(values[name])]:
        raise ModelError(f"{source.name}: its output {wide[0]} is float64. Export it in float32.")
    quantizing = (node for node in nodes if operator_name(node) in quantization.CONVERTERS)
    results = {name: values[name] for node in quantizing for name in node.output if name}
    probes = {name: x.node for name, x in results.items() if x.dtype in BYTES}
    return Graph([values[name].node for name in source.output_names], probes)


def nodes_behind(
    graph: onnx.GraphProto, outputs: Sequence[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that these values need, in order, and the names of all that they read."""
    nodes, needed = [], set(outputs)
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            nodes.append(node)
            needed.update(node.input)
    return nodes[::-1], needed


def _weight(source: Source, tensor: onnx.TensorProto) -> Tensor:
    try:
        return constant(load_tensor(tensor, source.path.parent))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "its data does not fit its shape"
        raise ModelError(
            f"{source.name}: the weight {tensor.name} cannot be read ({reason}). Download or "
            "export the model again."
        ) from error


def _convert(c: Call) -> Sequence[Tensor]:
    name = operator_name(c.node)
    if name not in CONVERTERS:
        raise Refusal(f"its definition uses {name}")
    folded = shape_arithmetic.folded(c) or (name not in _FOLDING and definitions.folded(c))
    result = folded or CONVERTERS[name](c)
    results = [result] if isinstance(result, Tensor) else result
    if any(c.node.output[len(results) :]):
        raise Refusal(f"only its first {len(results)} outputs can be computed")
    if any(map(_is_float64, (*c.tensors, *results))):
        raise Refusal("it computes in float64")
    return results


def _is_float64(x: Tensor) -> bool:
    """Constants may be, until they are cast."""
    node = x.node.args[0] if x.node.op == "broadcast" else x.node
    return x.is_float and x.dtype != "float32" and node.op != "const"
