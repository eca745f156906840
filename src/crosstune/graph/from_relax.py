"""Reads a Relax module into a graph, before anything in it is legalised."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.relax.backend import DispatchSortScan

from crosstune.errors import ModelError
from crosstune.graph import ops
from crosstune.graph.converters import CONVERTERS, Call
from crosstune.graph.guards import guarded_arguments
from crosstune.graph.nodes import Graph, Node
from crosstune.kernel.types import Shape
from crosstune.space.cpu.generic_lowering import describe

_MOST_GENERIC_INPUTS = 60


def read_module(module: Any) -> Graph:
    """Raises ModelError with every operator that cannot be compiled."""
    inputs = [
        Node("input", (), *_type(parameter.ty), {"number": number})
        for number, parameter in enumerate(module["main"].params)
    ]
    refused: dict[str, None] = {}
    result = _Reader(module, refused).read(inputs)
    if refused:
        raise ModelError(
            f"these operators cannot be compiled in the form that it uses: {', '.join(refused)}. "
            "Export the model without them, and do that part in the calling program."
        )
    return Graph(result if isinstance(result, list) else [result])


def _type(ty: Any) -> tuple[Shape, str]:
    """A tensor's shape and type, or those of a tuple's first tensor."""
    ty = ty.fields[0] if isinstance(ty, relax.TupleType) else ty
    sizes = getattr(getattr(ty, "shape", None), "values", None)
    if sizes is None or not all(isinstance(size, tirx.IntImm) for size in sizes):
        raise ModelError(
            "a tensor's shape depends on the values of the inputs. Export it with fixed shapes."
        )
    return tuple(int(size) for size in sizes), str(ty.dtype)


def _stand_in(ty: Any) -> Any:
    """Takes a refused operator's place, so that reading goes on to find the others."""
    if isinstance(ty, relax.TupleType):
        return [_stand_in(field) for field in ty.fields]
    return Node("refused", (), *_type(ty))


@contextmanager
def _silenced() -> Iterator[None]:
    """When a definition fails, TVM's C++ warns on stderr, beside the message that says why."""
    saved, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(nowhere)


class _Reader:
    def __init__(self, module: Any, refused: dict[str, None], legalised: str = "") -> None:
        """`legalised` names the operator that this module is TVM's definition of."""
        self._module, self._refused, self._legalised = module, refused, legalised
        self._values: dict[Any, Any] = {}

    def read(self, arguments: Sequence[Node]) -> Any:
        function = self._module["main"]
        self._values = dict(zip(function.params, arguments, strict=True))
        for block in function.body.blocks:
            for binding in block.bindings:
                self._values[binding.var] = self._value(binding.value)
        return self._value(function.body.body)

    def _value(self, expr: Any) -> Any:
        if isinstance(expr, tvm.ir.GenericConst):
            if expr not in self._values:  # So that a weight that is used twice is stored once.
                self._values[expr] = ops.const(np.from_dlpack(expr.value))
            return self._values[expr]
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return expr.value
        if isinstance(expr, relax.Var):
            return self._values[expr]
        if isinstance(expr, relax.Tuple):
            return [self._value(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self._value(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return tuple(int(size) for size in expr.values)
        return self._call(expr) if isinstance(expr, tvm.ir.Call) else expr

    def _call(self, expr: Any) -> Any:
        op = getattr(expr.op, "name", "an external function").removeprefix("relax.")
        if op == "shape_of":
            return self._value(expr.args[0]).shape
        call = Call([self._value(arg) for arg in expr.args], expr.attrs, *_type(expr.ty))
        if op == "shape_to_tensor":
            return ops.const(call.args[0], "int64")
        result: Node | list[Node] | None
        if op == "call_tir":
            op, result = expr.args[0].name_hint.rstrip("0123456789"), self._generic(expr, call)
        else:
            result = CONVERTERS[op](call) if op in CONVERTERS else None
            if result is None and not self._legalised:
                result = self._legalise(op, expr, guarded_arguments(op, call))
        if result is None:
            self._refused[self._legalised or op] = None
        return _stand_in(expr.ty) if result is None else result

    def _legalise(self, op: str, expr: Any, values: Sequence[Any]) -> Any:
        """Has TVM define this one operator as loops, and reads those."""
        parameters: dict[Any, Node] = {}

        def detached(arg: Any, value: Any) -> Any:
            if isinstance(value, list):
                fields = getattr(arg, "fields", [None] * len(value))
                return relax.Tuple([detached(*pair) for pair in zip(fields, value, strict=True)])
            if not isinstance(value, Node):
                return relax.ShapeExpr(value) if isinstance(value, tuple) else arg
            if value.op == "const" and value.size <= 16:  # Some definitions read these.
                return relax.const(np.array(value.attrs["value"]), value.dtype)
            variable = relax.Var("x", relax.TensorType(value.shape, value.dtype))
            parameters[variable] = value
            return variable

        args = [detached(*pair) for pair in zip(expr.args, values, strict=True)]
        builder = relax.BlockBuilder()
        with builder.function("main", list(parameters)):
            builder.emit_func_output(builder.emit(relax.Call(expr.op, args, expr.attrs)))
        try:
            with tvm.target.Target("llvm"), _silenced():
                module = relax.transform.LegalizeOps()(DispatchSortScan()(builder.get()))
        except Exception:  # TVM's definitions fail with anything from an assertion to a C++ check.
            return None
        return _Reader(module, self._refused, op).read(list(parameters.values()))

    def _generic(self, expr: Any, call: Call) -> Node | None:
        function, args = self._module[expr.args[0]], call.args[1]
        if isinstance(expr.ty, relax.TupleType) or len(function.params) != len(args) + 1:
            return None
        attrs, flops = describe(function.without_attr("global_symbol"))
        # Sorting and the like call back into TVM's runtime, which an artifact does without.
        if "call_packed" in str(attrs["definition"]) or len(args) > _MOST_GENERIC_INPUTS:
            return None
        name = expr.args[0].name_hint.rstrip("0123456789")
        attrs |= {"name": name, "flops": flops}
        return Node("generic", tuple(args), call.shape, call.dtype, attrs)
