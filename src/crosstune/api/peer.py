"""ONNX Runtime, as the reference for a model's outputs and for its speed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnxruntime

from crosstune.errors import ModelError
from crosstune.frontend.source import Source
from crosstune.space.steps import Array

_RELATIVE = 1e-3
_OF_LARGEST = 1e-4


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
        ) from None
    return lambda: session.run(None, inputs)


def first_mismatch(
    names: Sequence[str], actual: Sequence[Array], expected: Sequence[Array]
) -> str | None:
    """Describes the first output that is out of tolerance. Integers and booleans must be equal."""
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
            return (
                f"output {name!r} is {ours.dtype} {ours.shape} where ONNX Runtime's is "
                f"{theirs.dtype} {theirs.shape}"
            )
        wrong = ours != theirs
        if theirs.dtype.kind == "f":
            size = np.where(np.isfinite(theirs), np.abs(theirs), 0)
            with np.errstate(invalid="ignore", over="ignore"):
                close = np.abs(ours - theirs) <= _RELATIVE * size + _OF_LARGEST * size.max()
            wrong &= ~close & ~(np.isnan(ours) & np.isnan(theirs))
        if wrong.any():
            at = tuple(int(i) for i in np.argwhere(wrong)[0])
            return (
                f"output {name!r} differs from ONNX Runtime's in {wrong.sum()} of {wrong.size} "
                f"elements, first at {list(at)}: {ours[at]} against {theirs[at]}"
            )
    return None
