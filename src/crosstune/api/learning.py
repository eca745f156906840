"""`train` and `evaluate`, and the cost model that `tune` is asked to use."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from crosstune.api.destination import Destination
from crosstune.errors import UsageError
from crosstune.learn import evaluation, weights
from crosstune.learn.baseline import RandomCostModel
from crosstune.learn.mamba import MambaCostModel
from crosstune.learn.model import CostModel
from crosstune.records.store import Store
from crosstune.records.types import Device, Record

_UNTRAINED: dict[str, Callable[[int], CostModel]] = {
    "mamba": MambaCostModel,
    "random": RandomCostModel,
}
_STEPS = 3000
_STEPS_PER_REPORT = 300


@dataclass(frozen=True)
class TrainResult:
    path: Path
    devices: tuple[str, ...]
    kernels: int
    records: int


@dataclass(frozen=True)
class EvaluateResult(evaluation.Evaluation):
    """On whole traces."""

    random_start: evaluation.Evaluation | None
    kernels: int
    trained_kernels: int  # Those of them that the model has seen, on any device.


def open_cost_model(name_or_file: str, seed: int) -> CostModel:
    if name_or_file in _UNTRAINED:
        return _UNTRAINED[name_or_file](seed)
    if not Path(name_or_file).exists():
        raise UsageError(
            f"{name_or_file}: there is no such cost model or file. Use {', '.join(_UNTRAINED)}, "
            "or a file that `crosstune train` wrote."
        )
    return weights.load(Path(name_or_file), seed).model


def _stored(store: Store, names: Sequence[str]) -> list[Record]:
    """A CPU's name covers all the targets and thread counts that it was used with."""
    stored = [summary.device for summary in store.summaries()]
    devices: dict[Device, None] = {}
    for name in names:
        if not (matches := [d for d in stored if d.name.casefold() == name.strip().casefold()]):
            known = "; ".join(dict.fromkeys(device.name for device in stored)) or "none yet"
            raise UsageError(
                f"The store has no records of {name!r}. Add some with `crosstune data import`, or "
                f"name a device that it has: {known}."
            )
        devices |= dict.fromkeys(matches)
    return [record for device in devices for record in store.device_records(device)]


def _rankable(records: Sequence[Record], names: Sequence[str]) -> list[list[Record]]:
    if not (groups := evaluation.rankable(records)):
        raise UsageError(
            f"No kernel of {' or '.join(names)} has two different timings to rank. Add records."
        )
    return groups


def train(
    device_names: Sequence[str], out: str, seed: int, on_progress: Callable[[float], None]
) -> TrainResult:
    """`on_progress` gets the share that is done."""
    destination = Destination(out)
    with Store() as store:
        destination.refuse_if_same(store.path, "the store")
        records = _stored(store, device_names)
    _rankable(records, device_names)
    model = MambaCostModel(seed)
    for done in range(0, _STEPS, _STEPS_PER_REPORT):
        on_progress(done / _STEPS)
        model.fit(records, _STEPS_PER_REPORT)
    devices = tuple(dict.fromkeys(record.device.name for record in records))
    trained = weights.TrainedModel(model, devices, frozenset(r.kernel.key for r in records))
    with destination.draft() as draft:
        draft.write(weights.to_bytes(trained))
        destination.publish(draft)
    return TrainResult(destination.path, devices, len(trained.kernels), len(records))


def evaluate(path: Path, device_name: str) -> EvaluateResult:
    trained = weights.load(path)
    with Store() as store:
        traces = _rankable(_stored(store, [device_name]), [device_name])
    starts = evaluation.rankable(r for trace in traces for r in trace[: evaluation.RANDOM_START])
    whole = evaluation.evaluate(trained.model, traces)
    keys = {trace[0].kernel.key for trace in traces}
    return EvaluateResult(
        **{field.name: getattr(whole, field.name) for field in dataclasses.fields(whole)},
        random_start=evaluation.evaluate(trained.model, starts) if starts else None,
        kernels=len(keys),
        trained_kernels=len(keys & trained.kernels),
    )
