"""Measures a spread of candidates for training, where a search would chase the fastest."""

from __future__ import annotations

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable

from crosstune.learn.model import CostModel
from crosstune.records.types import Candidate, Record, Status
from crosstune.search import proposals
from crosstune.search.task import Task
from crosstune.search.tuner import TRAINING_STEPS, Tuner

_RANDOM, _SEARCHED = 5, 7  # A kernel's trials in one visit.
_KERNELS_PER_BATCH = 4
_REPEAT_EVERY = 8  # Batches, after which one kernel's earlier candidates are timed again.


def collect_records(tuner: Tuner, model: CostModel, seed: int, stop: Callable[[], bool]) -> None:
    """Visits the least measured kernels in turn.

    Random candidates teach a model to reject the bad, and searched ones to order the good.
    """
    rng, batches = random.Random(f"{seed} after {tuner.trials_reused}"), 0
    while tuner.trials_left() and not stop():
        tasks = [task for task in tuner.tasks.values() if not task.exhausted]
        rng.shuffle(tasks)
        tasks.sort(key=lambda task: task.trials // (_RANDOM + _SEARCHED))
        picks = [(t, c) for t in tasks[:_KERNELS_PER_BATCH] for c in _visit(t, model, rng)]
        batches += 1
        measured = [task for task in tuner.tasks.values() if task.valid]
        if measured and batches % _REPEAT_EVERY == 0:
            task = rng.choice(measured)
            count = min(len(task.valid), _RANDOM + _SEARCHED)
            picks += [(task, candidate) for candidate in rng.sample(list(task.valid), count)]
        tuner.measure(picks, stop)
        if not stop():
            model.fit(tuner.records, TRAINING_STEPS)


def _visit(task: Task, model: CostModel, rng: random.Random) -> list[Candidate]:
    searched = [] if task.trials else task.first_choices()[:_SEARCHED]
    searched += proposals.evolve(task, model, _SEARCHED - len(searched), rng)
    picks = list(dict.fromkeys([*searched, *proposals.sample(task, _RANDOM, rng)]))
    task.exhausted |= not picks
    return picks


def timed_twice(records: Iterable[Record]) -> list[list[tuple[float, float]]]:
    """For each kernel and device, the first two costs of every candidate that has two."""
    costs: dict[tuple[str, str], dict[Candidate, list[float]]] = defaultdict(dict)
    for record in records:
        if record.status is Status.OK:
            costs[record.features.group].setdefault(record.candidate, []).append(record.cost)
    pairs = ([(x[0], x[1]) for x in group.values() if len(x) > 1] for group in costs.values())
    return list(filter(None, pairs))


def noise(records: Iterable[Record]) -> float | None:
    """The median share by which two timings of one candidate differ, if any has two."""
    gaps = [abs(math.log(a / b)) for pairs in timed_twice(records) for a, b in pairs]
    return math.expm1(statistics.median(gaps)) if gaps else None
