"""What ONNX itself says about an operator: its value on constants, and its body as a function."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from crosstune.frontend.limits import check_size
from crosstune.frontend.operators.call import Call
from crosstune.frontend.operators.tensor import Tensor, constant
from crosstune.frontend.refusal import Refusal
from crosstune.graph import ops
from crosstune.sizes import is_variable

# Constants up to this size may be shapes, axes, scales or bounds. Larger ones are weights.
_SMALL = 1024
_OWN_VERSIONS = {"ai.onnx.preview": 1}


def _schema(c: Call) -> onnx.defs.OpSchema:
    domain = c.node.domain.removeprefix("ai.onnx") and c.node.domain
    return onnx.defs.get_schema(c.node.op_type, _OWN_VERSIONS.get(domain, c.opset), domain)


def _type(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    code = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return helper.make_tensor_type_proto(
        code, [None if is_variable(n) else n for n in tensor.shape]
    )


def _named(c: Call) -> dict[str, Tensor]:
    return {name: x for name, x in zip(c.node.input, c.inputs, strict=True) if x is not None}


def _result_shapes(c: Call) -> list[list[int]] | None:
    inputs = _named(c)
    types = {name: _type(tensor) for name, tensor in inputs.items()}
    values = {name: numpy_helper.from_array(x.value, name) for name, x in inputs.items()}
    try:
        results = onnx.shape_inference.infer_node_outputs(_schema(c), c.node, types, values)
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        onnx.defs.SchemaError,
    ):
        return None
    found = [results.get(name, onnx.TypeProto()).tensor_type for name in c.node.output if name]
    if all(
        x.HasField("shape") and all(d.HasField("dim_value") for d in x.shape.dim) for x in found
    ):
        return [[dim.dim_value for dim in x.shape.dim] for x in found]
    return None


def is_known(x: Tensor) -> bool:
    return x.formulas is None and ops.written_out(x.node).op == "const"


def folded(c: Call) -> list[Tensor] | None:
    """Its results, if they and its inputs are all small constants."""
    if not all(x.is_constant and x.size <= _SMALL for x in c.tensors):
        return None
    shapes = _result_shapes(c)
    small = shapes is not None and all(math.prod(shape) <= _SMALL for shape in shapes)
    return evaluated(c) if small else None


def of_constants(c: Call) -> list[Tensor]:
    """For an operator that only makes a table, of whatever size."""
    for shape in _result_shapes(c) or ():
        check_size(shape)
    return evaluated(c)


def evaluated(c: Call) -> list[Tensor]:
    from onnx.reference import ReferenceEvaluator  # Most models never pay for loading it.

    feeds = {name: tensor.value for name, tensor in _named(c).items()}
    node = onnx.NodeProto()
    node.CopyFrom(c.node)
    node.output[:] = [f"{name}:{number}" for number, name in enumerate(node.output)]
    sides = [[onnx.ValueInfoProto(name=name) for name in side] for side in (feeds, node.output)]
    graph = helper.make_graph([node], "node", sides[0], sides[1])
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets={node.domain: c.opset}).run(None, feeds)
    return [constant(result) for result in results]


def expanded(c: Call) -> list[Tensor]:
    """Converts the body that the standard gives the operator, in terms of simpler ones."""
    schema, body = _schema(c), onnx.FunctionProto()
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        version = _nearest(schema.context_dependent_function_opset_versions, c.opset)  # type: ignore[attr-defined]
        types = [_type(tensor).SerializeToString() for tensor in c.inputs]
        text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, c.node.SerializeToString(), types
        )
    else:
        version = _nearest(schema.function_opset_versions, c.opset)  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    body.ParseFromString(text)
    if not body.node:
        raise Refusal("ONNX does not define it for these inputs and attributes")
    settings = {name: x.default_value for name, x in schema.attributes.items()}
    settings |= {attribute.name: attribute for attribute in c.node.attribute}
    opset = next((entry.version for entry in body.opset_import if not entry.domain), c.opset)
    values = dict(zip(body.input, c.inputs, strict=False))
    _convert_all(replace(c, opset=opset), body.node, settings, values)
    # The first result stands in for those that are neither asked for nor made.
    first = values[body.output[0]]
    return [tensor for name in body.output if (tensor := values.get(name, first))]


def _convert_all(
    c: Call,
    nodes: Iterable[onnx.NodeProto],
    settings: Mapping[str, onnx.AttributeProto],
    values: dict[str, Tensor | None],
) -> None:
    """A body's branches depend only on shapes, and so are decided here."""
    for node in nodes:
        for attribute in list(node.attribute):
            if attribute.ref_attr_name:
                name, given = attribute.name, settings[attribute.ref_attr_name]
                node.attribute.remove(attribute)
                if given.type:
                    node.attribute.append(given)
                    node.attribute[-1].name = name
        inputs = [values.get(name) for name in node.input]
        node.input[:] = [name if x else "" for name, x in zip(node.input, inputs, strict=True)]
        call = replace(c, node=node, inputs=inputs)
        if node.op_type == "If":
            branch = call.attr("then_branch" if call[0].value.item() else "else_branch")
            _convert_all(c, branch.node, settings, values)
            results: Sequence[Tensor | None] = [values[value.name] for value in branch.output]
        else:
            results = c.convert(call)
        values.update((name, x) for name, x in zip(node.output, results, strict=False) if name)


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
