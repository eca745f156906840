"""What more trials promise, by the cost model's predictions and by how far off those have been.

A prediction is a candidate's score less its leader's. What it may bring is what the recent trials
with the nearest predictions did bring, so its uncertainty has no assumed shape: a candidate can be
far slower than it seemed, but hardly far faster.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from crosstune.learn.model import CostModel
from crosstune.records.types import Candidate, Choice, Record
from crosstune.search.task import Task

_RECENT, _FEWEST = 144, 48  # Trials that are drawn on.
_NEAREST = 16
_VISITS, _PER_VISIT = 16, 6  # The further trials whose gain is asked for.
_MOST_VISITS = 4  # Of one kernel.
_DRAWS = 400


class Promise(NamedTuple):
    advantage: float
    best_cost: float


class Outlook:
    def __init__(self) -> None:
        self._trials: deque[tuple[float, float]] = deque(maxlen=_RECENT)  # Predicted, and saved.
        self._latest: dict[Task, list[float]] = {}

    def promised(
        self, model: CostModel, picks: Sequence[tuple[Task, Candidate]]
    ) -> dict[Choice, Promise]:
        """Before they are timed."""
        found = {}
        for task in dict.fromkeys(task for task, _ in picks if task.best):
            assert task.best
            own = [candidate for other, candidate in picks if other is task]
            scores = model.score([task.best.features, *map(task.space.features, own)])
            self._latest[task] = advantages = (scores[1:] - scores[0]).tolist()
            for candidate, advantage in zip(own, advantages, strict=True):
                found[task.kernel, candidate] = Promise(advantage, task.best_cost)
        return found

    def note(self, promised: Mapping[Choice, Promise], records: Sequence[Record]) -> None:
        for record in records:
            if own := promised.get((record.kernel, record.candidate)):
                self._trials.append((own.advantage, max(1 - record.cost / own.best_cost, 0)))

    def gain(self, tasks: Collection[Task]) -> float:
        """As a share of the latency, if the trials go where they promise most.

        A kernel's next candidates are taken to be like its last.
        """
        if len(self._trials) < _FEWEST:
            return math.inf
        (predicted, saved), rng = np.array(self._trials).T, np.random.default_rng(0)
        visits = []  # What each further one of each kernel would save.
        for task in (x for x in tasks if x.best and not x.exhausted):
            advantages = np.array(self._latest.get(task) or predicted)
            nearest = np.abs(advantages[:, None] - predicted).argsort(1)[:, :_NEAREST]
            draws = rng.choice(saved[nearest].ravel(), (_DRAWS, _MOST_VISITS, _PER_VISIT))
            shares = np.maximum.accumulate(draws.max(2), 1).mean(0).clip(0, task.headroom())
            visits += (task.calls * task.best_cost * np.diff(shares, prepend=0)).tolist()
        total = sum(x.calls * x.best_cost for x in tasks if x.best)
        return float(sum(sorted(visits)[-_VISITS:]) / total)
