"""Estimates how much latency further trials would save, so that a search knows when to end.

Before a candidate is timed, the cost model predicts its *advantage*: its score less that of its
kernel's leader. A future candidate is expected to save what recent trials with the nearest
advantages did save. No distribution is assumed, because the errors are lopsided: a candidate can
be far slower than predicted, but is hardly ever far faster.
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

_RECENT_TRIALS = 144  # The estimate draws on so many.
_FEWEST_TRIALS = 48  # With fewer, there is no estimate.
_NEAREST = 16  # Trials that stand in for one future candidate.
# The estimate is for so many further visits to a kernel, each of a few trials.
_VISITS = 16
_TRIALS_PER_VISIT = 6
_MOST_VISITS = 4  # To one kernel.
_DRAWS = 400


class Prediction(NamedTuple):
    advantage: float
    best_cost: float


class GainEstimator:
    def __init__(self) -> None:
        # Each trial's predicted advantage, and the share of its kernel's time that it saved.
        self._trials: deque[tuple[float, float]] = deque(maxlen=_RECENT_TRIALS)
        self._latest_advantages: dict[Task, list[float]] = {}

    def predict(
        self, model: CostModel, picks: Sequence[tuple[Task, Candidate]]
    ) -> dict[Choice, Prediction]:
        """Scores the picks against their kernels' leaders. Call it before they are timed."""
        found = {}
        for task in dict.fromkeys(task for task, _ in picks if task.best):
            assert task.best
            candidates = [candidate for other, candidate in picks if other is task]
            scores = model.score([task.best.features, *map(task.space.features, candidates)])
            self._latest_advantages[task] = advantages = (scores[1:] - scores[0]).tolist()
            for candidate, advantage in zip(candidates, advantages, strict=True):
                found[task.kernel, candidate] = Prediction(advantage, task.best_cost)
        return found

    def observe(self, predictions: Mapping[Choice, Prediction], records: Sequence[Record]) -> None:
        """Notes what each predicted candidate really saved."""
        for record in records:
            if prediction := predictions.get((record.kernel, record.candidate)):
                saved = max(1 - record.cost / prediction.best_cost, 0)
                self._trials.append((prediction.advantage, saved))

    def gain(self, tasks: Collection[Task]) -> float:
        """Returns the share of the latency that the best further visits would save.

        A kernel's next candidates are taken to be like its last.
        """
        if len(self._trials) < _FEWEST_TRIALS:
            return math.inf
        predicted, saved = np.array(self._trials).T
        rng = np.random.default_rng(0)
        visits = []  # What each further visit to each kernel would save.
        for task in (x for x in tasks if x.best and not x.exhausted):
            advantages = np.array(self._latest_advantages.get(task) or predicted)
            nearest = np.abs(advantages[:, None] - predicted).argsort(1)[:, :_NEAREST]
            draws = rng.choice(saved[nearest].ravel(), (_DRAWS, _MOST_VISITS, _TRIALS_PER_VISIT))
            shares = np.maximum.accumulate(draws.max(2), 1).mean(0).clip(0, task.headroom())
            visits += (task.calls * task.best_cost * np.diff(shares, prepend=0)).tolist()
        total = sum(x.calls * x.best_cost for x in tasks if x.best)
        return float(sum(sorted(visits)[-_VISITS:]) / total)
