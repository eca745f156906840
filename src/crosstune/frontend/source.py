"""Finds the model that a user names, checks it and fixes its input shapes."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from crosstune.errors import ModelError, UsageError
from crosstune.files import replacing
from crosstune.frontend import zoo
from crosstune.frontend.limits import MOST_AXES, check_size
from crosstune.frontend.ranges import Point, Ranges
from crosstune.frontend.shape_inputs import deciding_inputs
from crosstune.frontend.shapes import Dim, Dims, bind_shapes, format_shape
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.support import check_support, describe_node, precision_of
from crosstune.frontend.weights import check_weights
from crosstune.kernel.types import Shape
from crosstune.records.home import cache_folder


@dataclass(frozen=True)
class TensorSpec:
    """An input. `dtype` is NumPy's name for its type."""

    name: str
    shape: Shape
    dtype: str
    fixed: tuple[float, ...] | None = None  # The only values that it may hold, in row-major order.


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
) -> Source:
    """Opens an ONNX file, `hf:OWNER/NAME` or `zoo:NAME`, and reads none of its weights.

    Raises ModelError for a model that cannot be compiled, and UsageError for shapes that do not
    fit it or leave a dimension dynamic. An input that decides a shape is fixed at its `values`.
    If it may be `ranged`, a repository's configuration gives the ranges where `shapes` give none.
    """
    name = os.fspath(spec)
    path = _locate(name, shapes or {})
    model = read_skeleton(path, name)
    check_support(model, name)
    check_weights(model, path, name)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    declared = {value.name: _dims(value) for value in inputs}
    if ranged and not shapes and name.startswith("hf:"):
        from crosstune.frontend.hub import configured_shapes

        shapes = configured_shapes(name.removeprefix("hf:"), declared)
    bound = bind_shapes(name, declared, shapes or {}, ranged=ranged)
    if ranges := Ranges.of(bound, declared):
        if not ranged:
            raise UsageError(f"{name}: ranges are for `tune`, on a CPU. Give fixed sizes here.")
        bound = dict(zip(bound, ranges.shapes_at(ranges.typical), strict=True))
    _check_sizes(name, bound | {tensor.name: tensor.dims for tensor in model.graph.initializer})
    fixed = {
        input_name: _fixed(name, input_name, bound[input_name], reader, values or {})
        for input_name, reader in deciding_inputs(model.graph).items()
    }
    specs = (TensorSpec(x.name, bound[x.name], _dtype(x, name), fixed.get(x.name)) for x in inputs)
    outputs, precision = tuple(x.name for x in model.graph.output), precision_of(model.graph)
    return Source(name, path, tuple(specs), outputs, precision, _metadata(model), ranges)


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
            text(x.name): [dim if isinstance(dim, str) else None for dim in _dims(x) or ()]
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
        raise ModelError(f"{cause}. Export it without that step, or with a constant in its place.")
    if name not in values and all(shape):
        raise ModelError(f"{cause}. Fix them with --inputs. The tuned model then takes no others.")
    return tuple(values[name].ravel().tolist()) if name in values else ()


def _locate(name: str, shapes: Mapping[str, Shape]) -> Path:
    if name.startswith("zoo:"):
        return _zoo_file(name.removeprefix("zoo:"), shapes)
    if name.startswith("hf:"):
        # Importing the hub's client takes longer than checking a local model.
        from crosstune.frontend.hub import download

        return download(name.removeprefix("hf:"))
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


def _dims(value: onnx.ValueInfoProto) -> Dims | None:
    tensor = value.type.tensor_type
    return tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    # Some exporters mark a dynamic dimension with -1, or call every one of them "?".
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return None if dim.dim_param in ("", "?", "None", "-1") else str(dim.dim_param)


def _dtype(value: onnx.ValueInfoProto, label: str) -> str:
    code = value.type.tensor_type.elem_type
    if not code:
        raise ModelError(f"{label}: the input {value.name} has no type. Export the model again.")
    return onnx.helper.tensor_dtype_to_np_dtype(code).name
