"""`train`, `adapt` and `evaluate`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crosstune.api.choices import check_choice, check_share
from crosstune.api.destination import Destination
from crosstune.api.stored import stored_records
from crosstune.errors import UsageError
from crosstune.learn import evaluation, sampling, teaching, weights
from crosstune.learn.lists import labelled
from crosstune.learn.model import Learner, OnProgress, stretch
from crosstune.learn.models import catalogue
from crosstune.learn.models.neural import NeuralCostModel
from crosstune.learn.transfer.methods import METHODS, Lesson
from crosstune.measure.lowered import LoweredFeatures
from crosstune.records.store import Store
from crosstune.records.types import Record

_LOWERING_BATCH = 500


@dataclass(frozen=True)
class Sampling:
    """Which of the stored records a model gets to see."""

    sampler: str
    share: float
    seed: int

    def __post_init__(self) -> None:
        check_choice("sampler", self.sampler, sampling.SAMPLERS)
        check_share("--share", self.share)


@dataclass(frozen=True)
class TrainResult:
    path: Path
    cost_model: str
    devices: tuple[str, ...]  # Those that this command taught it, as are the counts.
    kernels: int
    records: int


@dataclass(frozen=True)
class EvaluateResult(evaluation.Evaluation):
    """On whole traces."""

    random_start: evaluation.Evaluation | None
    kernels: int
    trained_kernels: int  # Those of them that the model has seen, on any device.


def train(
    device_names: Sequence[str],
    out: str,
    cost_model: str,
    choice: Sampling,
    on_progress: OnProgress,
) -> TrainResult:
    check_choice("cost model to train", cost_model, catalogue.LEARNERS)
    destination = Destination(out)
    with Store() as store, LoweredFeatures() as lowered:
        destination.refuse_if_same(store.path, "the store")
        model, scout = (catalogue.create(cost_model, choice.seed, lowered) for _ in range(2))
        records = _readable(store, device_names, model, lowered)
        sample, on_progress = _sample(records, choice, scout, lowered, on_progress, cold=True)
        teaching.train(model, sample, teaching.STEPS, on_progress)
    return _save(destination, model, sample)


def adapt(
    source: Path,
    device_name: str,
    out: str,
    method: str,
    choice: Sampling,
    on_progress: OnProgress,
) -> TrainResult:
    check_choice("method", method, METHODS)
    destination = Destination(out)
    with Store() as store, LoweredFeatures() as lowered:
        destination.refuse_if_same(store.path, "the store")
        trained = weights.load(source, choice.seed, lowered)
        if not isinstance(model := trained.model, NeuralCostModel):
            raise UsageError(
                f"{source}: a {model.name} model has no weights to transfer. Train a new one with "
                f"`crosstune train --cost-model {model.name} --device {device_name}`."
            )
        records = _readable(store, [device_name], model, lowered)
        earlier = _earlier(store, trained, records[0], lowered) if method == "mtl" else []
        cold = method == "scratch"
        scout = model.untrained(choice.seed) if cold else model.copy(choice.seed)
        sample, on_progress = _sample(records, choice, scout, lowered, on_progress, cold=cold)
        steps = teaching.adapting_steps(teaching.STEPS)
        model = teaching.adapt(
            model, method, Lesson(sample, steps, choice.seed, earlier, on_progress)
        )
    return _save(destination, model, sample, None if cold else trained)


def evaluate(path: Path, device_name: str) -> EvaluateResult:
    with Store() as store, LoweredFeatures() as lowered:
        trained = weights.load(path, lowering=lowered)
        traces = evaluation.rankable(_readable(store, [device_name], trained.model, lowered))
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


def _readable(
    store: Store, names: Sequence[str], model: Learner, lowered: LoweredFeatures
) -> list[Record]:
    """The devices' records that this model can read. There is something to rank among them."""
    records, whose = stored_records(store, names), " or ".join(names)
    if model.name in catalogue.READ_PROGRAMS:
        records = [record for record in records if lowered.can_lower(record.features)]
        if not records:
            raise UsageError(
                f"{model.name} reads lowered programs, and no record of {whose} is of a program "
                "that this crosstune can build. Use mamba, tlp or joint for other tuners' logs."
            )
    if not evaluation.rankable(records):
        raise UsageError(f"No kernel of {whose} has two different timings to rank. Add records.")
    return records


def _earlier(
    store: Store, trained: weights.TrainedModel, new: Record, lowered: LoweredFeatures
) -> list[Record]:
    """The records of the other devices and the kernels that a model was trained on."""
    names = [name for name in trained.devices if name != new.device.name]
    stored = {summary.device.name for summary in store.summaries()}
    if missing := [name for name in names if name not in stored]:
        raise UsageError(
            f"mtl trains on every device at once, and the store has no records of {missing[0]}. "
            "Import them, or use --method ckd, which needs none."
        )
    records = _readable(store, names, trained.model, lowered) if names else []
    return [record for record in records if record.kernel.key in trained.kernels]


def _sample(
    records: list[Record],
    choice: Sampling,
    scout: Learner,
    lowered: LoweredFeatures,
    on_progress: OnProgress,
    *,
    cold: bool,
) -> tuple[list[Record], OnProgress]:
    """The records to learn from, and what is left of the progress to report."""
    if scout.name in catalogue.READ_PROGRAMS:
        for start in range(0, len(records), _LOWERING_BATCH):
            on_progress(0.7 * start / len(records))
            lowered([record.features for record in records[start : start + _LOWERING_BATCH]])
        on_progress = stretch(on_progress, 0.7, 1)
    if choice.share == 1:
        return records, on_progress
    early, late = stretch(on_progress, 0, 0.4), stretch(on_progress, 0.4, 1)
    sample = sampling.from_log(
        records, choice.share, choice.sampler, scout, choice.seed, cold=cold, on_progress=early
    )
    if not labelled(sample):
        raise UsageError(
            f"A share of {choice.share:g} leaves {len(sample)} of {len(records)} records, and no "
            "kernel with two timings to rank. Raise --share."
        )
    return sample, late


def _save(
    destination: Destination,
    model: Learner,
    sample: Sequence[Record],
    source: weights.TrainedModel | None = None,
) -> TrainResult:
    devices = tuple(dict.fromkeys(record.device.name for record in sample))
    kernels = frozenset(record.kernel.key for record in sample)
    trained = (source or weights.TrainedModel(model, (), frozenset())).after(model, sample)
    destination.write(weights.to_bytes(trained))
    return TrainResult(destination.path, model.name, devices, len(kernels), len(sample))
