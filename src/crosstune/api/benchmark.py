"""`bench`: a tuned model's latency, alone or beside ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from crosstune.errors import MismatchError, UsageError
from crosstune.measure.compare import compare
from crosstune.runtime import cpu, cuda
from crosstune.runtime.artifact import read_artifact
from crosstune.runtime.engines import GpuEngine
from crosstune.runtime.model import Model

_ROUNDS = 15


@dataclass(frozen=True)
class BenchResult:
    latency_s: float
    cpu: str
    gpu: str | None
    threads: int
    onnxruntime_latency_s: float | None = None
    speedup: float | None = None


def bench(path: Path, against: str | None = None) -> BenchResult:
    """`against` is the model that it was tuned from. Their outputs must match."""
    with read_artifact(path) as artifact:
        model, inputs = Model(artifact, None), artifact.sample_inputs()
    gpu = cuda.open_gpu().name if isinstance(model._engine, GpuEngine) else None
    threads = cpu.usable_cores() if gpu else model.threads
    calls: dict[str, Callable[[], object]] = {}
    if against:
        from crosstune.api import peer
        from crosstune.frontend.samples import sample_inputs
        from crosstune.frontend.source import open_model

        try:
            source = open_model(against, {x.name: x.shape for x in model.get_inputs()})
            inputs = sample_inputs(source, seed=0)
            actual = model.run(source.output_names, inputs)
        except UsageError as error:
            raise UsageError(
                f"{path} and {against} differ in their inputs or outputs. {error} Give --against "
                "the model that was tuned."
            ) from None
        calls["theirs"] = theirs = peer.onnxruntime_call(source, inputs, threads)
        if mismatch := peer.first_mismatch(source.output_names, actual, theirs()):
            raise MismatchError(f"{path}: {mismatch}. Give --against the model that was tuned.")
    comparison = compare({"ours": lambda: model.run(None, inputs), **calls}, _ROUNDS)
    return BenchResult(
        comparison.latency_s("ours"),
        cpu.processor_name(),
        gpu,
        threads,
        comparison.latency_s("theirs") if against else None,
        comparison.speedup("ours", "theirs") if against else None,
    )
