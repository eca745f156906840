"""Folds new records into a knowledge base within a given time, and judges the result."""

from __future__ import annotations

import dataclasses
import random
import time
from collections.abc import Callable, Iterable, Sequence

from crosstune.learn import training
from crosstune.learn.evaluation import rankable
from crosstune.learn.lists import labelled
from crosstune.learn.metrics import pairwise_accuracy
from crosstune.learn.model import CostModel
from crosstune.learn.models.neural import NeuralCostModel
from crosstune.learn.transfer.ckd import Retention
from crosstune.learn.transfer.methods import TransferSetup
from crosstune.learn.weights import TrainedModel
from crosstune.records.types import Exemplar, Features, Record
from crosstune.search.seeds import sample_around
from crosstune.space.candidates import Space

LR_SCALE = 0.3  # Of the learning rate, for a model that has less to learn than to keep.

_MOST_EXEMPLARS = 6000
_HELD_BACK = 0.2
_PROBE_STEPS = 4
# In plain training steps: one of CKD's with its rehearsal, and a record's passes outside them.
_STEP_COST, _RECORD_COST = 3.5, 0.02
_FEWEST_STEPS = 20
_RECORDS_PER_STEP = 4  # More steps than this allows would learn the records by heart.
_REHEARSED = 16  # Candidates of one kernel.
_FEWEST_REHEARSED_KERNELS = 64
# Of the way to the weights that one run's records lead to. Those are few, and nearly all of good
# programs. Over many runs, what they have in common adds up and their noise does not. The first
# run on a device has more to teach.
_RUN_SHARE, _FIRST_RUN_SHARE = 0.25, 0.5
# Two CPUs may differ in one cache's size alone, and yet rank programs differently. To keep one
# while the other is learnt takes all three of these.
RETENTION = Retention(mu=4, nearest=2, device_lr_scale=30)


class _Stopped(Exception):
    pass


def with_winners(known: TrainedModel, winners: Iterable[Exemplar]) -> TrainedModel:
    """Adds the winners, keeping one for each kernel and device. Past a limit, the oldest go."""
    latest = {(x.kernel.key, x.device.key): x for x in (*known.exemplars, *winners)}
    return dataclasses.replace(known, exemplars=tuple(latest.values())[-_MOST_EXEMPLARS:])


def rehearsal(
    known: TrainedModel, sample: Sequence[Record], count: int, rng: random.Random
) -> list[list[Features]]:
    """Made-up candidates for up to `count` of the known kernels that the sample does not cover.

    Half are on the sample's own devices if it can, since nothing else keeps those from drifting.
    """
    covered = {record.features.group for record in sample}
    others = [x for x in known.exemplars if (x.kernel.key, x.device.key) not in covered]
    rng.shuffle(others)
    assert isinstance(known.model, NeuralCostModel)
    devices = {device for _, device in covered}
    # A winner's device has no speeds, and the model would take it for another.
    probed = known.model.devices | {record.device.key: record.device for record in sample}
    on_devices = [x for x in others if x.device.key in devices][: count // 2]
    pools = []
    for kernel, device, winner in list(dict.fromkeys([*on_devices, *others[:count]]))[:count]:
        if (space := Space(kernel, probed.get(device.key, device))).sketches:
            pools.append([space.features(c) for c in sample_around(space, winner, _REHEARSED, rng)])
    return pools


def adapt(known: TrainedModel, method: str, setup: TransferSetup) -> TrainedModel:
    """Learns the setup's sample by `method`. Of the setup's retention, only the ancestor counts."""
    assert isinstance(known.model, NeuralCostModel)
    count = max(setup.steps // 4, _FEWEST_REHEARSED_KERNELS)
    pools = rehearsal(known, setup.sample, count, random.Random(setup.seed))
    retention = dataclasses.replace(RETENTION, rehearsal=pools, ancestor=setup.retention.ancestor)
    setup = dataclasses.replace(setup, retention=retention)
    model = training.transfer(known.model.copy(setup.seed, LR_SCALE), method, setup)
    return known.updated(model, setup.sample)


def steps_for(sample: Sequence[Record]) -> int:
    """Returns the training steps that this sample deserves, given time enough."""
    return min(_FEWEST_STEPS + len(sample) // _RECORDS_PER_STEP, training.STEPS)


def adapt_within(
    known: TrainedModel,
    method: str,
    sample: Sequence[Record],
    *,
    seconds: float,
    seed: int,
    stop: Callable[[], bool] = lambda: False,
    ancestor: NeuralCostModel | None = None,
) -> TrainedModel | None:
    """Adapts within `seconds`. Returns None if it has nothing to learn, or is cut short."""
    assert isinstance(known.model, NeuralCostModel)
    deadline = time.monotonic() + seconds
    if not (groups := labelled(sample)):
        return None
    probe, largest = known.model.copy(seed), max((group for group, _ in groups), key=len)
    probe.train(largest, 1)  # The first step of a process is slow.
    start = time.monotonic()
    probe.train(largest, _PROBE_STEPS)
    plain_steps = (deadline - time.monotonic()) * _PROBE_STEPS / (time.monotonic() - start)
    affordable = int((plain_steps - _RECORD_COST * len(sample)) / _STEP_COST)
    if affordable < _FEWEST_STEPS:
        return None
    steps = min(affordable, steps_for(sample))

    def watch(done: float) -> None:
        if stop() or time.monotonic() > deadline:
            raise _Stopped

    setup = TransferSetup(
        sample, steps=steps, seed=seed, on_progress=watch, retention=Retention(ancestor=ancestor)
    )
    try:
        return adapt(known, method, setup)
    except _Stopped:
        return None


def adapt_if_better(
    known: TrainedModel,
    shipped: TrainedModel,
    *,
    earlier: Sequence[Record],
    fresh: Sequence[Record],
    seconds: float,
    seed: int,
    stop: Callable[[], bool],
) -> TrainedModel | None:
    """A step towards CKD's result, if it ranks a held-back part of the `fresh` records no worse."""
    assert isinstance(known.model, NeuralCostModel) and isinstance(shipped.model, NeuralCostModel)
    held = random.Random(seed).sample(fresh, round(_HELD_BACK * len(fresh)))
    if not (groups := rankable(held)):
        return None
    hidden = {(record.features.group, record.candidate) for record in held}
    sample = [r for r in (*earlier, *fresh) if (r.features.group, r.candidate) not in hidden]
    start = time.monotonic()
    before = _accuracy(known.model, groups)
    left_s = seconds - 2 * (time.monotonic() - start)
    result = adapt_within(
        known, "ckd", sample, seconds=left_s, seed=seed, stop=stop, ancestor=shipped.model
    )
    if result is None:
        return None
    assert isinstance(result.model, NeuralCostModel)
    is_first = fresh[0].device.key not in known.model.devices
    result.model.shrink_towards(known.model, _FIRST_RUN_SHARE if is_first else _RUN_SHARE)
    return result if _accuracy(result.model, groups) >= before else None


def _accuracy(model: CostModel, groups: Sequence[Sequence[Record]]) -> float:
    """Returns pairwise accuracy, with each kernel weighted by its records: a few say little."""
    return sum(
        len(group)
        * pairwise_accuracy(model.score([r.features for r in group]), [r.cost for r in group])
        for group in groups
    ) / sum(map(len, groups))
