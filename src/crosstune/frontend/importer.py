"""Converts a checked ONNX model into a Relax module with static shapes.

A node is folded if it can be, so that shape arithmetic is a constant by the time that an operator
reads it. Otherwise one of our converters takes it, or else TVM's.
"""

import io
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnx
import tvm
from tvm import relax, tirx
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, onnx_input

from crosstune.errors import ModelError
from crosstune.frontend.operators import CONVERTERS, definitions
from crosstune.frontend.operators.call import Call
from crosstune.frontend.operators.tensor import Tensor, constant
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.source import Source
from crosstune.frontend.support import MICROSOFT, STANDARD_DOMAINS, describe_node
from crosstune.frontend.weights import load_tensor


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
            return constant(Tensor(expr.args[0].args[0]).shape, "int64").expr
        return super().normalize(expr)


class _Importer(ONNXGraphImporter):  # type: ignore[misc]
    """Stands in for TVM's `from_onnx`, whose model check alone copies every weight twice."""

    def __init__(self, source: Source) -> None:
        super().__init__({}, {})
        self.bb = _StaticBuilder()
        self._source = source
        self._folder: Path = source.path.parent
        self._tensors: dict[str, Tensor] = {}

    def from_onnx(self, graph: onnx.GraphProto, opset: int) -> tvm.IRModule:
        try:
            return super().from_onnx(graph, opset)
        except _NodeError:
            # A builder that is destroyed with a block open logs a warning from C++.
            self.bb._end_block()
            raise

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        """`check_support` has."""

    def _parse_graph_initializers(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            try:
                self._tensors[tensor.name] = constant(load_tensor(tensor, self._folder))
            except (OSError, ValueError) as error:
                raise ModelError(
                    f"{self._source.name}: the weight {tensor.name} cannot be read "
                    f"({_reason(error)}). Download or export the model again."
                ) from error

    def _parse_graph_input(self, graph: onnx.GraphProto) -> None:
        # TVM would evaluate the declared dimensions' names as expressions, and fail on some.
        for spec in self._source.inputs:
            variable = self._new_var(self._sanitize_name(spec.name), list(spec.shape), spec.dtype)
            self._inputs[spec.name], self._tensors[spec.name] = variable, Tensor(variable)
            if spec.fixed is not None:
                self._tensors[spec.name] = constant(np.reshape(spec.fixed, spec.shape), spec.dtype)
        self._num_input = len(self._source.inputs)

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            inputs = [self._tensors[name] if name else None for name in node.input]
            try:
                results = self._convert(Call(node, inputs, self.opset, self._convert))
                if any(node.output[len(results) :]):
                    raise ValueError(f"only its first {len(results)} outputs can be computed")
            except Exception as error:
                # Converters fail with anything from an assertion to a C++ check.
                raise _NodeError(
                    f"{self._source.name}: {describe_node(node)} cannot be imported: "
                    f"{_reason(error)}. Check the input shapes, or export the model without "
                    "this form of the operator."
                ) from error
            self._tensors.update(zip(node.output, results, strict=False))
        self._nodes = {value.name: self._tensors[value.name].expr for value in graph.output}

    def _convert(self, c: Call) -> Sequence[Tensor]:
        node = c.node
        if node.op_type == "Constant":
            if node.attribute[0].HasField("t"):
                return [constant(load_tensor(node.attribute[0].t, self._folder))]
            return definitions.evaluated(c)
        result: Tensor | Sequence[Tensor] | None = None
        if node.domain != MICROSOFT:
            result = definitions.folded(c)
            if result is None and node.op_type in CONVERTERS:
                result = CONVERTERS[node.op_type](c)
        result = self._by_tvm(c) if result is None else result
        return [result] if isinstance(result, Tensor) else result

    def _by_tvm(self, c: Call) -> list[Tensor]:
        attributes = self._parse_attr(c.node.attribute)
        attributes["tvm_custom"] = {"name": c.node.name, "num_outputs": len(c.node.output)}
        inputs = onnx_input(x.expr if x else None for x in c.inputs)
        result = self._convert_operator(c.node.op_type, inputs, attributes, c.opset)
        if isinstance(result, relax.Tuple):
            return [_settled(field) for field in result.fields]
        if isinstance(result.ty, relax.TupleType):
            result = self.bb.emit(result)
            return [Tensor(relax.TupleGetItem(result, n)) for n in range(len(result.ty.fields))]
        return [_settled(result)]


def _settled(value: relax.Expr) -> Tensor:
    """TVM holds shapes as `ShapeExpr` and scalars as `PrimExpr`, which most converters reject."""
    if isinstance(value, relax.ShapeExpr):
        return constant([int(size) for size in value.values], "int64")
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return constant(value.value, str(value.ty))
    return Tensor(value)


def _calls(expr: relax.Expr, operator: str) -> bool:
    return isinstance(expr, tvm.ir.Call) and getattr(expr.op, "name", None) == operator


def _reason(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
