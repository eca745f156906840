"""Writes elementwise programs, and the epilogue that ends in a store to the output."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from crosstune.kernel.steps import is_float
from crosstune.kernel.types import Shape, Step
from crosstune.space.gpu.writer import C_TYPES, CodeWriter

Place = Callable[[Shape], str]  # An element's offset in an operand that has the given strides.
Loaded = Mapping[int, Sequence[str]]  # Values of a kernel's inputs, by their numbers.

_FORMS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "maximum": "{0} < {1} || {1} != {1} ? {1} : {0}",  # Keeps a NaN on either side.
    "minimum": "{1} < {0} || {1} != {1} ? {1} : {0}",
    "power": "pow({0}, {1})",
    "negative": "-{0}",
    "abs": "fabs({0})",
    "remainder": "fmod({0}, {1})",
    "round": "rint({0})",
    **{name: name + "({0})" for name in ("sqrt", "floor", "ceil", "log", "exp", "erf", "tanh")},
    **{name: name + "({0})" for name in ("log1p", "expm1", "sin", "cos", "atan")},
    "reinterpret": "FLOAT_OF_BITS((unsigned){0})",
    "sigmoid": "1.0f / (1.0f + exp(-{0}))",
    "gelu": "0.5f * {0} * (1.0f + erf({0} * 0.70710678f))",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "where": "{0} ? {1} : {2}",
    "cast": "{0}",
}
# Unsigned arithmetic wraps, where a compiler may assume that signed arithmetic never does.
_INTEGER_FORMS = {
    "add": "(unsigned long){0} + {1}",
    "subtract": "(unsigned long){0} - {1}",
    "multiply": "(unsigned long){0} * {1}",
    "negative": "-(unsigned long){0}",
    "abs": "{0} < 0 ? -(unsigned long){0} : {0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "left_shift": "(unsigned long){0} << {1}",
    "right_shift": "{0} >> {1}",
    "reinterpret": "BITS_OF_FLOAT({0})",
    "divide": "{1} == 0 ? {0} : {1} < 0 && {1} == -1 ? -(unsigned long){0} : {0} / {1}",
}
_FORMS_BY_TYPE = {
    ("cast", "bool"): "{0} != 0",
    ("multiply", "float32"): "ROUNDED_PRODUCT({0}, {1})",
}


def literal(value: float, dtype: str) -> str:
    if dtype == "float64":
        return (
            f"({float(value)!r})"
            if np.isfinite(value)
            else f"((double){literal(value, 'float32')})"
        )
    if dtype != "float32":
        return f"(({C_TYPES[dtype]}){int(value) % 2**64}ul)"
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if np.isfinite(single):
        return f"({float(single)!r}f)"
    return f"FLOAT_OF_BITS({int(single.view(np.uint32))}u)"


def expression(op: str, args: Sequence[str], dtype: str) -> str:
    forms = _FORMS if is_float(dtype) else _FORMS | _INTEGER_FORMS
    form = _FORMS_BY_TYPE.get((op, dtype)) or forms[op]
    return f"({C_TYPES[dtype]})({form.format(*args)})"


def write_step(s: CodeWriter, step: Step, args: Sequence[str]) -> str:
    """One step that is neither a load nor a reduction."""
    if step.op == "const":
        return literal(step.value, step.dtype)
    return s.let(C_TYPES[step.dtype], expression(step.op, args, step.dtype))


def loaded_inputs(program: Sequence[Step]) -> list[int]:
    """The numbers of the kernel's inputs that it reads."""
    return list(dict.fromkeys(int(step.value) for step in program if step.op == "input"))


def evaluate(
    s: CodeWriter, program: Sequence[Step], anchors: Sequence[str], inputs: Loaded
) -> Sequence[str]:
    """An elementwise program's results for several elements."""
    values: list[Sequence[str]] = []
    for step in program:
        if step.op == "anchor":
            values.append(anchors)
        elif step.op == "input":
            values.append(inputs[int(step.value)])
        else:
            lanes = ([values[arg][lane] for arg in step.args] for lane in range(len(anchors)))
            values.append([write_step(s, step, args) for args in lanes])
    return values[-1] if values else anchors


def finish(s: CodeWriter, anchors: Sequence[str], place: Place) -> None:
    """Applies the kernel's epilogue to adjacent results, and stores them."""
    kernel = s.kernel
    inputs = {
        number: s.load(number, place(kernel.inputs[number].strides), len(anchors))
        for number in loaded_inputs(kernel.epilogue)
    }
    s.store(place(kernel.output.strides), evaluate(s, kernel.epilogue, anchors, inputs))
