"""`evaluate`: how well a cost model ranks stored records."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from crosstune.commands.training_data import readable_records
from crosstune.compiler.lowered import LoweredFeatures
from crosstune.learn import evaluation, weights
from crosstune.records.store import Store


@dataclass(frozen=True)
class EvaluateResult(evaluation.Evaluation):
    """On whole traces."""

    random_start: evaluation.Evaluation | None
    kernels: int
    trained_kernels: int  # Those of them that the model has seen, on any device.


def evaluate(path: Path, device_name: str) -> EvaluateResult:
    with Store() as store, LoweredFeatures() as lowered:
        trained = weights.load(path, lowering=lowered)
        traces = evaluation.rankable(readable_records(store, [device_name], trained.model, lowered))
        whole = evaluation.evaluate(trained.model, traces)
        starts = evaluation.rankable(r for t in traces for r in t[: evaluation.RANDOM_START])
        random_start = evaluation.evaluate(trained.model, starts) if starts else None
    keys = {trace[0].kernel.key for trace in traces}
    return EvaluateResult(
        **{field.name: getattr(whole, field.name) for field in dataclasses.fields(whole)},
        random_start=random_start,
        kernels=len(keys),
        trained_kernels=len(keys & trained.kernels),
    )
