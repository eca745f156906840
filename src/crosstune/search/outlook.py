"""What more trials promise, by the cost model's predictions and by how far off those have been.

A prediction is a candidate's score less its leader's. A line through the recent trials turns that
into a gain, and their distances from the line are its uncertainty. Their spread is not taken to be
normal: a candidate can be far slower than it seemed, but hardly far faster.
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

_RECENT, _FEWEST = 144, 48  # Trials that the line goes through.
_AHEAD = 12  # More trials of every kernel, whose gain is asked for.
_DRAWS = 400
_WORST = -0.5  # A loss beyond this says nothing more of gains.


class Promise(NamedTuple):
    advantage: float
    best_cost: float


class Outlook:
    def __init__(self) -> None:
        self._trials: deque[tuple[float, float]] = deque(maxlen=_RECENT)  # Predicted and measured.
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
                self._trials.append(
                    (own.advantage, math.log(max(own.best_cost / record.cost, math.exp(_WORST))))
                )

    def gain(self, tasks: Collection[Task]) -> float:
        """As a share of the latency. A kernel's next candidates are taken to be like its last."""
        if len(self._trials) < _FEWEST:
            return math.inf
        predicted, measured = np.array(self._trials).T
        slope = max(np.cov(predicted, measured)[0, 1] / (predicted.var(ddof=1) or 1), 0)
        rest, rng = measured - slope * predicted, np.random.default_rng(0)
        saved = 0.0
        for task in (x for x in tasks if x.best and not x.exhausted):
            advantages = rng.choice(self._latest.get(task) or predicted, (_DRAWS, _AHEAD))
            bests = (slope * advantages + rng.choice(rest, advantages.shape)).max(1)
            bests = bests.clip(0, max(measured.max(), 0))
            saved += task.calls * task.best_cost * min(np.mean(1 - np.exp(-bests)), task.headroom())
        return float(saved / sum(x.calls * x.best_cost for x in tasks if x.best))
