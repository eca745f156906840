"""Finds the model that a user names, checks it and fixes its input shapes."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from crosstune.dtypes import NUMERIC
from crosstune.errors import ModelError, UsageError
from crosstune.files import replacing
from crosstune.frontend import zoo
from crosstune.frontend.limits import MOST_AXES, check_size
from crosstune.frontend.ranges import Point, Ranges
from crosstune.frontend.refusal import Unsupported
from crosstune.frontend.shape_inputs import deciding_inputs
from crosstune.frontend.shapes import Dim, Dims, bind_shapes, format_shape, unlike_symbols
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.support import check_order, check_support, describe_node, precision_of
from crosstune.frontend.weights import check_weights, load_tensor
from crosstune.kernel.types import Shape
from crosstune.records.home import cache_folder

_MOST_SETTINGS, _LARGEST_SETTING = 8, 64


@dataclass(frozen=True)
class TensorSpec:
    """An input. `dtype` is NumPy's name for its type, or ONNX's if it is no tensor."""

    name: str
    shape: Shape
    dtype: str
    fixed: tuple[float, ...] | None = None  # The only values that it may hold, in row-major order.
    is_optional: bool = False  # An initializer of its name is its default.

    @property
    def is_numeric(self) -> bool:
        """Whether it is a tensor of a type that is compiled."""
        return self.dtype in NUMERIC


@dataclass(frozen=True)
class Source:
    """A checked model. The file at `path` may declare dimensions that `inputs` has fixed."""

    name: str
    path: Path
    inputs: tuple[TensorSpec, ...]
    output_names: tuple[str, ...]
    precision: str = "float32"  # The narrowest that the file has.
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)  # For a session.
    ranges: Ranges | None = None  # If it is for ranges, `inputs` are at their typical sizes.
    refusal: Unsupported | None = field(default=None, compare=False)  # If it is already known.

    def at(self, point: Point) -> Source:
        """At fixed sizes within its ranges."""
        assert self.ranges
        pairs = zip(self.inputs, self.ranges.shapes_at(point), strict=True)
        return replace(self, inputs=tuple(replace(x, shape=own) for x, own in pairs), ranges=None)

    def with_ranges(self, ranges: Ranges) -> Source:
        fixed = replace(self, ranges=ranges).at(ranges.typical)
        return replace(fixed, ranges=ranges) if any(len(x) > 1 for x in ranges.values) else fixed


def open_model(
    spec: str | os.PathLike[str],
    shapes: Mapping[str, Shape] | None = None,
    values: Mapping[str, NDArray[Any]] | None = None,
    ranged: bool = False,
    lenient: bool = False,
    label: str | None = None,
) -> Source:
    """Opens an ONNX file, `hf:OWNER/NAME` or `zoo:NAME`, and reads none of its weights.

    Raises ModelError for a model that cannot be compiled, and UsageError for shapes that do not
    fit it or leave a dimension dynamic. An input that decides a shape is fixed at its `values`.
    If it may be `ranged`, a repository's configuration gives the ranges where `shapes` give none.
    If it is `lenient`, what cannot be compiled becomes the source's `refusal`.
    """
    name, path = label or os.fspath(spec), _locate(os.fspath(spec), shapes or {})
    model = read_skeleton(path, name)
    refusal = None
    try:
        check_support(model, name)
    except Unsupported as error:
        if not lenient:
            raise
        refusal = error
    check_order(model.graph, name)
    check_weights(model, path, name)
    deciding, weights = deciding_inputs(model.graph), {x.name for x in model.graph.initializer}
    optional = _optional_inputs(model, deciding, {*(shapes or ()), *(values or ())})
    inputs = [value for value in model.graph.input if value.name not in weights] + optional
    declared = {value.name: declared_dims(value) for value in inputs}
    if ranged and not shapes and name.startswith("hf:"):
        from crosstune.frontend.hub import configured_shapes

        shapes = configured_shapes(name.removeprefix("hf:"), declared)
    declared = _told_apart(model, declared, shapes or {})
    bound = bind_shapes(name, declared, shapes or {}, ranged=ranged)
    if ranges := Ranges.of(bound, declared):
        if not ranged:
            raise UsageError(f"{name}: ranges are for `tune`, on a CPU. Give fixed sizes here.")
        bound = dict(zip(bound, ranges.shapes_at(ranges.typical), strict=True))
    _check_sizes(name, bound | {tensor.name: tensor.dims for tensor in model.graph.initializer})
    try:
        fixed = {
            x: _fixed(name, x, bound[x], reader, values or {})
            for x, reader in deciding.items()
            if x not in weights and not refusal
        }
    except Unsupported as error:
        if not lenient:
            raise
        fixed, refusal = {}, error
    specs = tuple(
        TensorSpec(x.name, bound[x.name], _dtype(x, name), fixed.get(x.name), x.name in weights)
        for x in inputs
    )
    outputs, precision = tuple(x.name for x in model.graph.output), precision_of(model.graph)
    return Source(name, path, specs, outputs, precision, _metadata(model), ranges, refusal)


def defaults_of(source: Source) -> dict[str, NDArray[Any]]:
    """Those of its optional inputs."""
    names = {x.name for x in source.inputs if x.is_optional}
    weights = read_skeleton(source.path, source.name).graph.initializer if names else ()
    return {x.name: load_tensor(x, source.path.parent) for x in weights if x.name in names}


def _optional_inputs(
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


def _told_apart(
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


def _metadata(model: onnx.ModelProto) -> dict[str, Any]:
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


def _check_sizes(label: str, shapes: Mapping[str, Sequence[int]]) -> None:
    for name, shape in shapes.items():
        try:
            check_size(shape)
        except ValueError as error:
            raise ModelError(f"{label}: {name} is too large: {error}. Use a smaller one.") from None


def _fixed(
    label: str, name: str, shape: Shape, reader: onnx.NodeProto, values: Mapping[str, NDArray[Any]]
) -> tuple[float, ...]:
    cause = f"{label}: the values of the input {name} decide the form of {describe_node(reader)}"
    if len(shape) > 1 or math.prod(shape) > 2 * MOST_AXES:
        raise Unsupported(f"{cause}. Export it without that step, or with a constant in its place.")
    if name not in values and all(shape):
        raise Unsupported(f"{cause}. Fix them with --inputs. The tuned model then takes no others.")
    return tuple(values[name].ravel().tolist()) if name in values else ()


def _locate(name: str, shapes: Mapping[str, Shape]) -> Path:
    if name.startswith("zoo:"):
        return _zoo_file(name.removeprefix("zoo:"), shapes)
    if name.startswith("hf:"):
        # Importing the hub's client takes longer than checking a local model.
        from crosstune.frontend.hub import download

        return download(name.removeprefix("hf:"), shapes)
    # Links stay unresolved, because external data lies beside the link and not its target.
    return Path(name).absolute()


def _zoo_file(name: str, shapes: Mapping[str, Shape]) -> Path:
    """One file per shape, because the peers optimise a static graph further than a dynamic one."""
    first, *_ = zoo.input_shapes(name, shapes).values()
    path = cache_folder() / "zoo" / f"{name}-{format_shape(first)}-v{zoo.VERSION}.onnx"
    try:
        read_skeleton(path, name)
    except ModelError:
        _write_atomically(path, zoo.build(name, shapes), f"zoo:{name}")
    return path


def _write_atomically(path: Path, model: onnx.ModelProto, label: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(model.SerializeToString())
    except OSError as error:
        raise UsageError(
            f"{label}: the network cannot be written to {path.parent} ({error.strerror}). "
            "Set CROSSTUNE_HOME to a writable folder with free space."
        ) from None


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


def _dtype(value: onnx.ValueInfoProto, label: str) -> str:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        return type_name(value.type)
    code = value.type.tensor_type.elem_type
    if not code:
        raise ModelError(f"{label}: the input {value.name} has no type. Export the model again.")
    return onnx.helper.tensor_dtype_to_np_dtype(code).name


def type_name(kind: onnx.TypeProto) -> str:
    """As ONNX Runtime writes it, such as seq(tensor(float))."""

    def element(code: int) -> str:
        return str(onnx.TensorProto.DataType.Name(code)).lower()

    if kind.HasField("sequence_type"):
        return f"seq({type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({type_name(kind.optional_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({element(kind.map_type.key_type)},{type_name(kind.map_type.value_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"
