"""What an ONNX file declares about its inputs, its outputs and itself."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import onnx

from crosstune.errors import ModelError
from crosstune.frontend.shapes import Dim, Dims, unlike_symbols
from crosstune.kernel.types import Shape

_MOST_SETTINGS, _LARGEST_SETTING = 8, 64


def declared_dims(value: onnx.ValueInfoProto) -> Dims | None:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        return ()
    tensor = value.type.tensor_type
    return tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    # Some exporters mark a dynamic dimension with -1, or call every one of them "?".
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return None if dim.dim_param in ("", "?", "None", "-1") else str(dim.dim_param)


def declared_type(value: onnx.ValueInfoProto, label: str) -> str:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        return _type_name(value.type)
    code = value.type.tensor_type.elem_type
    if not code:
        raise ModelError(f"{label}: the input {value.name} has no type. Export the model again.")
    return onnx.helper.tensor_dtype_to_np_dtype(code).name


def _type_name(kind: onnx.TypeProto) -> str:
    """As ONNX Runtime writes it, such as seq(tensor(float))."""

    def element(code: int) -> str:
        return str(onnx.TensorProto.DataType.Name(code)).lower()

    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_name(kind.optional_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({element(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"


def metadata_of(model: onnx.ModelProto) -> dict[str, Any]:
    """Under ONNX Runtime's names, with the names of the inputs' and outputs' dimensions."""

    def text(value: str | bytes) -> str:
        return value if isinstance(value, str) else value.decode(errors="replace")

    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    ends = [*(x for x in graph.input if x.name not in weights), *graph.output]
    return {
        "producer_name": text(model.producer_name),
        "graph_name": text(graph.name),
        "domain": text(model.domain),
        "description": text(model.doc_string),
        "graph_description": text(graph.doc_string),
        "version": model.model_version if model.HasField("model_version") else 2**63 - 1,
        "custom_metadata_map": {text(x.key): text(x.value) for x in model.metadata_props},
        "dimensions": {
            text(x.name): [dim if isinstance(dim, str) else None for dim in declared_dims(x) or ()]
            for x in ends
        },
    }


def optional_inputs(
    model: onnx.ModelProto, deciding: Collection[str], named: Collection[str]
) -> list[onnx.ValueInfoProto]:
    """The initializers that may be fed: those that the user has named, and a few small ones.

    Some exporters list every weight as an input. Those are built in, as they have to be for speed.
    """
    weights = {x.name: x for x in model.graph.initializer if model.ir_version >= 4}
    listed = [x for x in model.graph.input if x.name in weights]
    sizes = [math.prod(weights[x.name].dims) for x in listed]
    are_settings = len(sizes) <= _MOST_SETTINGS and max(sizes, default=0) <= _LARGEST_SETTING
    return [
        onnx.helper.make_tensor_value_info(x.name, weights[x.name].data_type, weights[x.name].dims)
        for x in listed
        if x.name not in deciding and (x.name in named or are_settings)
    ]


def told_apart(
    model: onnx.ModelProto, declared: dict[str, Dims | None], shapes: Mapping[str, Shape]
) -> dict[str, Dims | None]:
    """Without the names that the shapes give several sizes, if the model works that way."""
    if not (unlike := unlike_symbols(declared, shapes)):
        return declared
    trial = onnx.ModelProto()
    trial.CopyFrom(model)
    del trial.graph.value_info[:]
    for value in trial.graph.output:
        value.ClearField("type")
    for value in trial.graph.input:
        for dim, size in zip(
            value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False
        ):
            dim.dim_value = size.stop - 1 if isinstance(size, range) else size
    try:
        onnx.shape_inference.infer_shapes(trial, strict_mode=True, data_prop=True)
    except onnx.shape_inference.InferenceError:
        return declared
    return {
        name: dims and tuple(None if dim in unlike else dim for dim in dims)
        for name, dims in declared.items()
    }
