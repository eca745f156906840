"""Converts a checked ONNX model into a Relax module with static shapes.

TVM's importer does the converting. It is driven one node at a time, so that a failure names its
node and so that shape arithmetic is a constant by the time that an operator reads it.
"""

import io
import math
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from tvm import relax, tirx
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from crosstune.errors import ModelError
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.source import Source
from crosstune.frontend.support import STANDARD_DOMAINS, describe_node
from crosstune.frontend.weights import load_tensor

# Constants up to this size may be shapes, axes, scales or bounds. Larger ones are weights.
_SHAPE_ELEMENTS = 16
# The operators that exporters compute shapes with. None has a result much larger than its inputs.
_SHAPE_ARITHMETIC = frozenset(
    {"Abs", "Add", "And", "Cast", "Ceil", "Concat", "Div", "Equal", "Floor", "Gather", "Greater"}
    | {"Less", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "ReduceProd", "Reshape", "Slice"}
    | {"Split", "Sqrt", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where"}
)


def import_model(source: Source) -> tvm.IRModule:
    """A module whose `main` takes `source.inputs` and holds the weights as constants.

    `main` returns a tensor for a model with one output, and a tuple for several. Operators stay
    at the Relax level, except those that TVM's importer can only express as `call_tir`.
    """
    model = read_skeleton(source.path, source.name)
    # TVM's importer prints and warns about what the error raised here already says.
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        opsets = (entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)
        module = _Importer(source).from_onnx(model.graph, next(opsets, 1))
    module["main"] = relax.analysis.remove_all_unused(module["main"])
    return module


class _NodeError(ModelError):
    """A node cannot be converted."""


class _StaticBuilder(relax.BlockBuilder):  # type: ignore[misc]
    """Answers with a constant where a converter would read a tensor's shape at run time."""

    def normalize(self, expr: relax.Expr) -> relax.Expr:
        if _calls(expr, "relax.shape_to_tensor") and _calls(expr.args[0], "relax.shape_of"):
            return _constant(np.array(_shape(expr.args[0].args[0]), np.int64))
        return super().normalize(expr)


class _Importer(ONNXGraphImporter):  # type: ignore[misc]
    """Stands in for TVM's `from_onnx`, whose model check alone copies every weight twice."""

    def __init__(self, source: Source) -> None:
        super().__init__(
            {spec.name: list(spec.shape) for spec in source.inputs},
            {spec.name: spec.dtype for spec in source.inputs},
        )
        self.bb = _StaticBuilder()
        self._source = source
        self._folder: Path = source.path.parent

    def from_onnx(self, graph: onnx.GraphProto, opset: int) -> tvm.IRModule:
        try:
            return super().from_onnx(graph, opset)
        except _NodeError:
            # A builder that is destroyed with a block open logs a warning from C++.
            self.bb._end_block()
            raise

    def _parse_graph_initializers(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            try:
                self._nodes[tensor.name] = _constant(load_tensor(tensor, self._folder))
            except (OSError, ValueError) as error:
                raise ModelError(
                    f"{self._source.name}: the weight {tensor.name} cannot be read "
                    f"({_reason(error)}). Download or export the model again."
                ) from error

    def _parse_graph_input(self, graph: onnx.GraphProto) -> None:
        # TVM would evaluate the declared dimensions' names as expressions, and fail on some.
        for spec in self._source.inputs:
            variable = self._new_var(self._sanitize_name(spec.name), list(spec.shape), spec.dtype)
            self._nodes[spec.name] = self._inputs[spec.name] = variable
        self._num_input = len(self._source.inputs)

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            try:
                values = self._convert(node)
            except Exception as error:
                # Converters fail with anything from an assertion to a C++ check.
                raise _NodeError(
                    f"{self._source.name}: {describe_node(node)} cannot be imported: "
                    f"{_reason(error)}. Check the input shapes, or export the model without "
                    "this form of the operator."
                ) from error
            self._nodes.update(zip(node.output, values, strict=False))

    def _convert(self, node: onnx.NodeProto) -> list[relax.Expr]:
        inputs = [self._nodes[name] if name else None for name in node.input]
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            return [_constant(load_tensor(node.attribute[0].t, self._folder))]
        if node.op_type == "Constant" or (
            node.op_type in _SHAPE_ARITHMETIC and all(map(_is_small_constant, inputs))
        ):
            return [_constant(array) for array in self._evaluate(node, inputs)]
        if node.op_type == "Clip" and all(map(_is_small_constant, inputs[1:])):
            return [self.bb.emit(_clip(node, *inputs))]
        if node.op_type == "Gather" and not all(map(_is_constant, inputs)):
            return [self.bb.emit(_gather(node, *inputs))]
        super()._construct_nodes(onnx.GraphProto(node=[node]))
        return [self._settle(self._nodes[name]) if name else None for name in node.output]

    def _evaluate(self, node: onnx.NodeProto, inputs: list[relax.Expr]) -> list[NDArray[Any]]:
        feeds = {
            name: value.value.numpy()
            for name, value in zip(node.input, inputs, strict=True)
            if name
        }
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [onnx.ValueInfoProto(name=name) for name in feeds],
            [onnx.ValueInfoProto(name=name) for name in node.output],
        )
        results = ReferenceEvaluator(graph, opsets={node.domain: self.opset}).run(None, feeds)
        return [np.asarray(result) for result in results]

    def _settle(self, value: relax.Expr) -> relax.Expr:
        """A constant, or a variable with a static shape.

        TVM holds shapes as `ShapeExpr` and scalars as `PrimExpr`, which most converters reject.
        """
        if isinstance(value, relax.ShapeExpr):
            return _constant(np.array([int(size) for size in value.values], np.int64))
        if isinstance(value, tirx.IntImm | tirx.FloatImm):
            return _constant(np.array(value.value, str(value.ty)))
        if _is_constant(value):
            return value
        if not isinstance(value, relax.Var):
            value = self.bb.emit(value)
        _shape(value)
        return value


def _shape(value: relax.Expr) -> list[int]:
    shape = getattr(value.ty, "shape", None)
    if isinstance(shape, relax.ShapeExpr) and all(isinstance(n, tirx.IntImm) for n in shape.values):
        return [int(size) for size in shape.values]
    raise ValueError("the shape of its result is not known until the model runs")


def _calls(expr: relax.Expr, operator: str) -> bool:
    return isinstance(expr, tvm.ir.Call) and getattr(expr.op, "name", None) == operator


def _constant(array: NDArray[Any]) -> relax.Expr:
    # Given an array and no type, `relax.const` narrows 64-bit values to 32 bits.
    return relax.const(tvm.runtime.tensor(array))


def _is_constant(value: relax.Expr) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def _is_small_constant(value: relax.Expr | None) -> bool:
    """True for an omitted input too."""
    return value is None or (_is_constant(value) and math.prod(_shape(value)) <= _SHAPE_ELEMENTS)


def _gather(node: onnx.NodeProto, table: relax.Expr, indices: relax.Expr) -> relax.Expr:
    """One `take`, where TVM spends four more operators on negative indices.

    Wrapping gives those their meaning, and keeps an index that is out of range inside the table.
    """
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
    extent = _shape(table)[axis]
    if not _is_constant(indices):
        return relax.op.take(table, indices, axis, mode="wrap")
    positions = indices.value.numpy()
    if ((positions < -extent) | (positions >= extent)).any():
        raise ValueError(f"it indexes past the end of an axis of {extent}")
    return relax.op.take(table, _constant(np.asarray(positions % extent)), axis)


def _clip(node: onnx.NodeProto, x: relax.Expr, *bounds: relax.Expr | None) -> relax.Expr:
    """TVM lowers Clip straight to two `call_tir`s, which no epilogue could recognise."""
    dtype = np.dtype(str(x.ty.dtype))
    limits: dict[str, float] = {"min": -math.inf, "max": math.inf}
    if dtype.kind != "f":
        limits = {"min": np.iinfo(dtype).min, "max": min(np.iinfo(dtype).max, 2**63 - 1)}
    limits.update((attribute.name, attribute.f) for attribute in node.attribute)
    for name, bound in zip(("min", "max"), bounds, strict=False):
        if bound is not None and not math.isnan(value := bound.value.numpy().item()):
            limits[name] = value
    # ONNX lets the upper bound win when the two cross, and Relax the lower.
    return relax.op.clip(x, min(limits["min"], limits["max"]), limits["max"])


def _reason(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
