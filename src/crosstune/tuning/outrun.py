"""Where a model that is all native is still slower than ONNX Runtime, its file gets both."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from crosstune.check.inputs import sample_inputs
from crosstune.compiler.artifact_writer import copy_members
from crosstune.destination import Destination
from crosstune.errors import ArtifactError, UsageError
from crosstune.files import scratch_folder
from crosstune.measure.compare import compare, in_turn
from crosstune.partition.graph_files import WholeGraph
from crosstune.partition.writer import add_graph
from crosstune.runtime.handed_over import FALLBACK
from crosstune.runtime.loading import load
from crosstune.tuning.budget import Budget
from crosstune.tuning.result import TuneResult
from crosstune.tuning.variants import Opened

# A smaller loss is within the noise, or is not worth a file of twice the size.
_LEAST_RATIO, _LEAST_GAP_S = 0.97, 2e-4
_RACE_S = 3.0


def with_faster_runtime(
    result: TuneResult, variants: Sequence[Opened], destination: Destination, budget: Budget
) -> TuneResult:
    """A second race has to bear the first one out."""
    is_one_graph = len({source.path for source, _ in variants}) == 1
    if not (is_one_graph and _loses(result.speedup, result.latency_s)) or budget.interrupted:
        return result
    source, _ = variants[0]
    feeds = [feed or sample_inputs(own, 0) for own, feed in variants[: result.shapes]]
    with budget.deferring_interrupt(), scratch_folder() as folder, destination.draft() as draft:
        with destination.published() as native, zipfile.ZipFile(draft, "w") as archive:
            copy_members(native, archive, "")
            add_graph(archive, WholeGraph(source).write(folder, source.output_names, {}))
            ours = load(f"/proc/self/fd/{native.fileno()}", threads=result.threads)
        draft.flush()
        try:
            theirs = load(f"/proc/self/fd/{draft.fileno()}", threads=result.threads)
            calls = {
                name: in_turn([partial(model.run, None, feed) for feed in feeds])
                for name, model in (("ours", ours), ("theirs", theirs))
            }
            race = compare(calls, 7, _RACE_S)
        except (ArtifactError, UsageError):  # It lacks the model's types, or the inputs are bad.
            return result
        ratio = race.steady_speedup("ours", "theirs")
        if not _loses(ratio, race.latency_s("ours")):
            return result
        destination.publish(draft)
    return replace(
        result,
        latency_s=race.latency_s("theirs"),
        onnxruntime_latency_s=None,
        speedup=None,
        elapsed_s=budget.elapsed_s(),
        native_share=0.0,
        handed_over=(FALLBACK,),
    )


def _loses(speedup: float | None, latency_s: float | None) -> bool:
    if not speedup or not latency_s:
        return False
    return speedup < _LEAST_RATIO and latency_s * (1 - speedup) > _LEAST_GAP_S
