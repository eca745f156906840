"""Checks a model that is loaded here, in the way that its precision calls for."""

from __future__ import annotations

from crosstune.check import accuracy, layerwise, verdict
from crosstune.check.cases import Cases
from crosstune.frontend.source import Source
from crosstune.runtime.fallback_executor import without_fallback
from crosstune.runtime.model import Model


def judge_model(
    model: Model, source: Source, cases: Cases, max_error: float | None
) -> tuple[str, float | None]:
    """Whose outputs it matches, and its error if that has a bound. Raises MismatchError."""
    # It is the native code that is checked, also where ONNX Runtime would run in its place.
    runs = (without_fallback(model).run(source.output_names, case.inputs) for case in cases.cases)
    if max_error is not None:
        return cases.by, accuracy.require_within(source, cases, runs, max_error)
    if source.precision != "int8":
        return verdict.judge_all(source, cases, runs), None
    inner = (model.probe(case.inputs) for case in cases.cases)
    layerwise.judge_all(source, cases, zip(runs, inner, strict=True))
    return cases.by, None
