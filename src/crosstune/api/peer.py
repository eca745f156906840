"""ONNX Runtime, as the reference for a model's outputs and for its speed.

Where it lacks the model's opset or one of its operators, ONNX's own evaluator gives the outputs.
"""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from crosstune.errors import ModelError
from crosstune.frontend.source import Source
from crosstune.space.steps import Array

RUNTIME, EVALUATOR = "ONNX Runtime", "ONNX's reference evaluator"

_RELATIVE = 1e-3
_OF_LARGEST = 1e-4
_LACKS = re.compile(
    "NOT_IMPLEMENTED|is under development|not a registered function"
    "|No Op registered|not supported|Unsupported|is not defined for",
)


class Expected(NamedTuple):
    outputs: Sequence[Array]
    by: str


def onnxruntime_call(
    source: Source, inputs: Mapping[str, Array], threads: int
) -> Callable[[], list[Array]]:
    """A function that runs the model on these inputs. It holds a copy of the weights."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    try:
        session = onnxruntime.InferenceSession(source.path, options, ["CPUExecutionProvider"])
        session.run(None, inputs)
    except Exception as error:  # Its exceptions have no common base.
        reason = " ".join(str(error).split())[:300]
        raise ModelError(
            f"{source.name}: ONNX Runtime cannot run it, so no result could be checked "
            f"({reason}). Check the input shapes, or export the model again."
        ) from error
    return lambda: session.run(None, inputs)


def expected(source: Source, inputs: Mapping[str, Array], threads: int) -> Expected:
    return expected_with_call(source, inputs, threads)[0]


def expected_with_call(
    source: Source, inputs: Mapping[str, Array], threads: int
) -> tuple[Expected, Callable[[], list[Array]] | None]:
    """The call is ONNX Runtime's, if the outputs are."""
    try:
        call = onnxruntime_call(source, inputs, threads)
        return Expected(call(), RUNTIME), call
    except ModelError as error:
        if _LACKS.search(str(error.__cause__)):
            with contextlib.suppress(Exception):  # It fails with whatever NumPy raises.
                return Expected(_evaluated(source, inputs), EVALUATOR), None
        raise


def _evaluated(source: Source, inputs: Mapping[str, Array]) -> list[Array]:
    from onnx.reference import ReferenceEvaluator

    with warnings.catch_warnings(action="ignore"):
        outputs = ReferenceEvaluator(onnx.load(source.path)).run(None, dict(inputs))
    return [np.asarray(output) for output in outputs]


def first_mismatch(
    names: Sequence[str], actual: Sequence[Array], expected: Sequence[Array], by: str = RUNTIME
) -> str | None:
    """Describes the first output that is out of tolerance. Integers and booleans must be equal."""
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
            return (
                f"output {name!r} is {ours.dtype} {ours.shape} where that of {by} is "
                f"{theirs.dtype} {theirs.shape}"
            )
        wrong = ours != theirs
        if theirs.dtype.kind == "f":
            size = np.where(np.isfinite(theirs), np.abs(theirs), 0)
            with np.errstate(invalid="ignore", over="ignore"):
                allowed = _RELATIVE * size + _OF_LARGEST * size.max(initial=0)
                close = np.abs(ours - theirs) <= allowed
            wrong &= ~close & ~(np.isnan(ours) & np.isnan(theirs))
        if wrong.any():
            at = tuple(int(i) for i in np.argwhere(wrong)[0])
            return (
                f"output {name!r} differs from that of {by} in {wrong.sum()} of {wrong.size} "
                f"elements, first at {list(at)}: {ours[at]} against {theirs[at]}"
            )
    return None
