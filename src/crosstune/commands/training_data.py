"""What `train`, `adapt` and `evaluate` share: the records that a model gets, and its file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crosstune.commands.validation import check_choice, check_share
from crosstune.compiler.lowered import LoweredFeatures
from crosstune.destination import Destination
from crosstune.errors import UsageError
from crosstune.learn import evaluation, sampling, weights
from crosstune.learn.lists import labelled
from crosstune.learn.model import Learner, OnProgress, subrange
from crosstune.learn.models import catalogue
from crosstune.records.store import Store
from crosstune.records.types import Record
from crosstune.sites.stored_devices import stored_records
from crosstune.space.candidates import with_todays_features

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
    devices: tuple[str, ...]  # Those that this command trained it on, as are the counts.
    kernels: int
    records: int


def readable_records(
    store: Store, names: Sequence[str], model: Learner, lowered: LoweredFeatures
) -> list[Record]:
    """The devices' records that this model can read. There is something to rank among them."""
    records, whose = with_todays_features(stored_records(store, names)), " or ".join(names)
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


def sample_records(
    records: list[Record],
    choice: Sampling,
    proxy_model: Learner,
    lowered: LoweredFeatures,
    on_progress: OnProgress,
    *,
    cold_start: bool,
) -> tuple[list[Record], OnProgress]:
    """The records to learn from, and what is left of the progress to report."""
    if proxy_model.name in catalogue.READ_PROGRAMS:
        for start in range(0, len(records), _LOWERING_BATCH):
            on_progress(0.7 * start / len(records))
            lowered([record.features for record in records[start : start + _LOWERING_BATCH]])
        on_progress = subrange(on_progress, 0.7, 1)
    if choice.share == 1:
        return records, on_progress
    early, late = subrange(on_progress, 0, 0.4), subrange(on_progress, 0.4, 1)
    sample = sampling.from_log(
        records,
        choice.share,
        sampler=choice.sampler,
        proxy_model=proxy_model,
        seed=choice.seed,
        cold_start=cold_start,
        on_progress=early,
    )
    if not labelled(sample):
        raise UsageError(
            f"A share of {choice.share:g} leaves {len(sample)} of {len(records)} records, and no "
            "kernel with two timings to rank. Raise --share."
        )
    return sample, late


def save_model(
    destination: Destination,
    model: Learner,
    sample: Sequence[Record],
    source: weights.TrainedModel | None = None,
) -> TrainResult:
    devices = tuple(dict.fromkeys(record.device.name for record in sample))
    kernels = frozenset(record.kernel.key for record in sample)
    trained = (source or weights.TrainedModel(model, devices=(), kernels=frozenset())).updated(
        model, sample
    )
    destination.write(weights.to_bytes(trained))
    return TrainResult(
        path=destination.path,
        cost_model=model.name,
        devices=devices,
        kernels=len(kernels),
        records=len(sample),
    )
