"""What an artifact keeps of the run that made it, for `report` to show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from crosstune.frontend.ranges import Point
from crosstune.kernel.types import Kernel
from crosstune.records.types import Status
from crosstune.search.tuner import Tuner
from crosstune.space.dispatch import Choice, Dispatch
from crosstune.tuning.budget import Budget


class History:
    def __init__(self, tuner: Tuner, budget: Budget, typical: Point = ()) -> None:
        self._tuner, self._budget, self._typical = tuner, budget, typical
        self._timeline: list[tuple[float, int, float]] = []

    def note(self) -> None:
        """From when every kernel that is searched has a timing."""
        tasks = self._tuner.tasks.values()
        if all(task.best or task.exhausted for task in tasks):
            cost = sum(task.calls * task.best_cost for task in tasks if task.best)
            if cost and (not self._timeline or self._timeline[-1][2] != cost):
                self._timeline.append((self._budget.elapsed_s(), self._tuner.trials, cost))

    def data(self, winners: Mapping[Kernel, Choice]) -> dict[str, Any]:
        tuner, kernels = self._tuner, []
        for kernel, choice in winners.items():
            task = tuner.tasks[kernel.at(self._typical)]
            candidate = choice.typical if isinstance(choice, Dispatch) else choice
            record = task.valid.get(candidate)
            kernels.append(
                {
                    "trials": task.trials,
                    "latency_s": record.latency_s if record else None,
                    "primitives": task.space.features(candidate).primitives,
                }
            )
        failed = [record for record in tuner.records if record.status is not Status.OK]
        examples = {record.status: record.detail for record in failed}
        counts = Counter(record.status for record in failed)
        # Costs have the machine's drift divided out. This puts its usual speed back.
        usual_s = tuner.usual_reference_s
        return {
            "elapsed_s": self._budget.elapsed_s(),
            "timeline": [(*when, cost * usual_s) for *when, cost in self._timeline],
            "ranks": [[*pair, count] for pair, count in sorted(tuner.ranks.items())],
            "failures": [[status, count, examples[status]] for status, count in counts.items()],
            "kernels": kernels,
        }
