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

from crosstune.check.without_telemetry import onnxruntime
from crosstune.errors import ModelError
from crosstune.frontend.source import Source
from crosstune.kernel.types import Array

RUNTIME, EVALUATOR = "ONNX Runtime", "ONNX's reference evaluator"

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
