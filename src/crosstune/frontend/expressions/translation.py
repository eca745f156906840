"""Reads each `te.compute` as arithmetic on whole arrays over its loops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.helper import np_dtype_to_tensor_dtype
from tvm import te, tirx

from crosstune.errors import ModelError
from crosstune.frontend.expressions.terms import Term, Terms, Value
from crosstune.kernel.steps import ELEMENTWISE
from crosstune.kernel.types import Shape

# By TVM's name for a node: ONNX's operator, and NumPy's for where no input is involved.
_BINARY: dict[str, tuple[str, Callable[..., Any]]] = {
    "Add": ("Add", np.add),
    "Sub": ("Sub", np.subtract),
    "Mul": ("Mul", np.multiply),
    "Div": ("Div", ELEMENTWISE["divide"]),
    "Mod": ("Mod", np.fmod),
    "FloorDiv": ("", np.floor_divide),
    "FloorMod": ("", np.mod),
    "Min": ("Min", np.minimum),
    "Max": ("Max", np.maximum),
    "EQ": ("Equal", np.equal),
    "NE": ("", np.not_equal),
    "LT": ("Less", np.less),
    "LE": ("LessOrEqual", np.less_equal),
    "GT": ("Greater", np.greater),
    "GE": ("GreaterOrEqual", np.greater_equal),
    "And": ("And", np.logical_and),
    "Or": ("Or", np.logical_or),
}
_TESTS = ("EQ", "LT", "LE", "GT", "GE")
_SAME_NAME = """Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Pow Sigmoid Sin
    Sinh Sqrt Tan Tanh"""
_FUNCTIONS = {name.lower(): name for name in _SAME_NAME.split()}
_FUNCTIONS |= {"fabs": "Abs", "nearbyint": "Round", "isnan": "IsNaN"}
_REDUCERS = {"Add": "ReduceSum", "Mul": "ReduceProd", "Max": "ReduceMax", "Min": "ReduceMin"}


def shape_of(tensor: Any) -> Shape:
    if not all(isinstance(extent, tirx.IntImm) and extent.value > 0 for extent in tensor.shape):
        raise ModelError(
            f"{tensor.name} has the shape {tensor.shape}. Give it fixed sizes above 0."
        )
    return tuple(map(int, tensor.shape))


def stages(outputs: Sequence[Any]) -> list[Any]:
    """Every tensor behind the outputs, each after those that it reads."""
    found: dict[Any, Any] = {}

    def visit(tensor: Any) -> None:
        if tensor.op not in found:
            for source in tensor.op.input_tensors:
                visit(source)
            found[tensor.op] = tensor

    for output in outputs:
        visit(output)
    return list(found.values())


def to_onnx(
    inputs: Mapping[str, Any], outputs: Mapping[str, Any], constants: Mapping[Any, Term]
) -> onnx.ModelProto:
    """`constants` holds the values of further placeholders, by their `op`."""
    terms, known = Terms(), dict(constants)
    for name, tensor in inputs.items():
        value = Value(name, shape_of(tensor), np.dtype(str(tensor.dtype)))
        terms.graph.input(name, value.shape, np_dtype_to_tensor_dtype(value.dtype))
        known[tensor.op] = value
    for tensor in stages(list(outputs.values())):
        if tensor.op not in known:
            try:
                known[tensor.op] = _Compute(terms, known, tensor).result()
            except ValueError as error:
                raise ModelError(f"{tensor.name} cannot be compiled: {error}.") from None
    results = {name: terms.node("Identity", known[x.op]) for name, x in outputs.items()}
    types = {name: np_dtype_to_tensor_dtype(x.dtype) for name, x in results.items()}
    return terms.graph.finish({name: x[:2] for name, x in results.items()}, types)


def _kind(expr: Any) -> str:
    return type(expr).__name__


class _Compute:
    """A `guard` says where an expression is evaluated at all, and so where indices must fit."""

    def __init__(self, terms: Terms, known: Mapping[Any, Term], tensor: Any) -> None:
        if not isinstance(tensor.op, te.ComputeOp) or tensor.op.num_outputs > 1:
            raise ValueError("only a te.compute with one result can be")
        self._terms, self._known, self._shape = terms, known, shape_of(tensor)
        self._body, loops = tensor.op.body[0], [*tensor.op.axis, *tensor.op.reduce_axis]
        bounds = [(loop.dom.min, loop.dom.extent) for loop in loops]
        if not all(isinstance(bound, tirx.IntImm) for pair in bounds for bound in pair):
            raise ValueError("the bounds of its loops are not fixed")
        self._extents = tuple(int(extent) for _, extent in bounds)
        grid = np.ix_(*(np.arange(int(extent)) + int(start) for start, extent in bounds))
        self._loops = [(x.var, at.astype(str(x.var.ty))) for x, at in zip(loops, grid, strict=True)]

    def result(self) -> Term:
        body, always = self._body, self._constant(True, "bool")
        term = (
            self._reduction(body, always) if _kind(body) == "Reduce" else self._term(body, always)
        )
        term = self._terms.reshape(term, term.shape[: len(self._shape)])
        return self._terms.expand(term, self._shape)

    def _constant(self, value: Any, dtype: Any) -> Term:
        return np.full([1] * len(self._extents), value, dtype)

    def _reduction(self, body: Any, always: Term) -> Term:
        reducer, terms, loops = body.combiner, self._terms, (self._extents, len(self._shape))
        step, source = reducer.result[0], body.source[0]
        plain = _kind(step) in _REDUCERS and {step.a, step.b} == {reducer.lhs[0], reducer.rhs[0]}
        if not plain or len(body.source) > 1:
            raise ValueError("its reduction is not a sum, product, maximum or minimum")
        if not _is_true(self._term(body.condition, always)):
            raise ValueError("TVM's own build ignores a reduction's `where`, so use if_then_else")
        total = None
        if _kind(step) == "Add" and _kind(source) == "Mul":
            factors = self._term(source.a, always), self._term(source.b, always)
            total = terms.contract(*factors, *loops)
        if total is None:
            total = terms.reduce(_REDUCERS[_kind(step)], self._term(source, always), *loops)
        start = self._term((body.init or reducer.identity_element)[0], always)
        idle = _kind(step) == "Add" and not isinstance(start, Value) and not start.any()
        return total if idle else self._binary(_kind(step), total, start)

    def _term(self, expr: Any, guard: Term) -> Term:
        kind = _kind(expr)
        if kind in ("IntImm", "FloatImm"):
            return self._constant(expr.value, str(expr.ty))
        if kind == "Var":
            for variable, positions in self._loops:
                if variable.same_as(expr):
                    return positions
            raise ValueError(f"it uses {expr.name}, which is none of its axes")
        if kind in _BINARY:
            a, b = self._term(expr.a, guard), self._term(expr.b, guard)
            if (
                kind.endswith(("Div", "Mod"))
                and b.dtype.kind != "f"
                and isinstance(b, Value)
                and not _is_true(guard)
            ):
                b = self._terms.where(
                    guard, b, self._constant(1, b.dtype)
                )  # A 0 would fail the run.
            return self._binary(kind, a, b)
        if kind == "Not":
            return self._not(self._term(expr.a, guard))
        if kind == "Cast":
            return self._terms.cast(self._term(expr.value, guard), str(expr.ty))
        if kind == "Select":
            return self._choice(expr.condition, expr.true_value, expr.false_value, guard)
        if kind != "Call":
            raise ValueError(f"it uses {kind}")
        return self._function(expr.op.name.rpartition(".")[2], list(expr.args), guard)

    def _function(self, name: str, args: list[Any], guard: Term) -> Term:
        if name == "tensor_load":
            return self._load(args[0], args[1:], guard)
        if name == "if_then_else":
            return self._choice(args[0], args[1], args[2], guard)
        terms = [self._term(arg, guard) for arg in args]
        if name == "rsqrt":
            return self._terms.node("Reciprocal", self._terms.node("Sqrt", *terms))
        if name not in _FUNCTIONS:
            raise ValueError(f"it uses {name}")
        return self._terms.node(_FUNCTIONS[name], *terms, dtype="bool" if name == "isnan" else None)

    def _choice(self, condition: Any, then: Any, otherwise: Any, guard: Term) -> Term:
        test = self._term(condition, guard)
        guards = (
            x if _is_true(guard) else self._binary("And", guard, x) for x in (test, self._not(test))
        )
        return self._terms.where(test, *map(self._term, (then, otherwise), guards))

    def _not(self, term: Term) -> Term:
        return self._terms.node("Not", term) if isinstance(term, Value) else np.asarray(~term)

    def _binary(self, kind: str, a: Term, b: Term) -> Term:
        node, (op, function) = self._terms.node, _BINARY[kind]
        if not isinstance(a, Value) and not isinstance(b, Value):
            with np.errstate(all="ignore"):
                return np.asarray(function(a, b))
        if kind == "NE":
            return self._not(self._binary("EQ", a, b))
        if kind == "FloorDiv" and a.dtype.kind == "f":
            return node("Floor", node("Div", a, b))
        if kind == "FloorMod" and a.dtype.kind == "f":
            return node("Sub", a, node("Mul", self._binary("FloorDiv", a, b), b))
        if kind == "FloorDiv":
            return node("Div", node("Sub", a, node("Mod", a, b)), b)
        if kind in ("Mod", "FloorMod"):
            return node("Mod", a, b, fmod=int(kind == "Mod"))
        return node(op, a, b, dtype="bool" if kind in _TESTS else None)

    def _load(self, tensor: Any, args: Sequence[Any], guard: Term) -> Term:
        source, indices = self._known[tensor.op], []
        for arg, extent in zip(args, source.shape, strict=True):
            index = self._terms.cast(self._term(arg, guard), "int64")
            if not isinstance(index, Value):
                outside = (index < 0) | (index >= extent)
                if outside.any() and not isinstance(guard, Value) and (outside & guard).any():
                    raise ValueError(f"it reads outside {tensor.name}, at {arg}")
                index = np.asarray(np.clip(index, 0, extent - 1))
            elif not _is_true(guard):
                index = self._terms.where(guard, index, self._constant(0, "int64"))
            indices.append(index)
        return self._terms.load(source, indices, len(self._extents))


def _is_true(term: Term) -> bool:
    return not isinstance(term, Value) and bool(term.all())
