"""The kernels' first programs, by which a run settles its network before it searches."""

from __future__ import annotations

from collections.abc import Iterable

from crosstune.kernel.types import Kernel
from crosstune.records.store import Store
from crosstune.records.types import Candidate, Device
from crosstune.search.initialisers import Initialiser
from crosstune.search.tuner import Tuner
from crosstune.sites.runner import LiveRunner
from crosstune.space.candidates import Space
from crosstune.tuning.budget import Budget


class FirstChoices:
    """An `Initialiser` that chooses once for each kernel. Unless it `times`, nothing is run."""

    def __init__(
        self,
        initialiser: Initialiser,
        device: Device,
        runner: LiveRunner,
        store: Store,
        budget: Budget,
        times: bool,
    ) -> None:
        self._initialiser, self._place, self._budget = initialiser, (device, runner, store), budget
        self._chosen: dict[Kernel, list[Candidate]] = {}
        self.times = times

    def __call__(self, space: Space) -> list[Candidate]:
        if space.kernel not in self._chosen:
            self._chosen[space.kernel] = self._initialiser(space)
        return self._chosen[space.kernel]

    def stopped(self) -> bool:
        return self._budget.spent()

    def _tuner(self, kernels: Iterable[Kernel]) -> Tuner:
        calls, most = dict.fromkeys(kernels, 1), None if self.times else 0
        return Tuner(calls, *self._place, most_trials=most, initialiser=self)

    def leaders(self, kernels: Iterable[Kernel]) -> dict[Kernel, Candidate]:
        return {kernel: task.leader() for kernel, task in self._tuner(kernels).tasks.items()}

    def latencies_s(self, kernels: Iterable[Kernel]) -> dict[Kernel, float]:
        """Those that are not timed are the store's or the estimate's."""
        tuner = self._tuner(kernels)
        tuner.start(self.stopped)
        return {kernel: task.latency_s() for kernel, task in tuner.tasks.items()}
