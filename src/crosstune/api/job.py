"""One tuning run from import to artifact, within its budget."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from pathlib import Path

from crosstune.api import peer
from crosstune.api.assemble import write_artifact
from crosstune.api.budget import Budget
from crosstune.api.destination import Destination
from crosstune.api.kernels import import_network
from crosstune.api.progress import KernelProgress, Observer, Progress
from crosstune.api.tuning import Settings, TuneResult
from crosstune.errors import MismatchError, UsageError
from crosstune.frontend.samples import sample_inputs
from crosstune.frontend.source import Source
from crosstune.graph.network import Network
from crosstune.learn.model import CostModel
from crosstune.measure.compare import Comparison, compare, least_seconds
from crosstune.measure.lowered import LoweredFeatures
from crosstune.measure.runner import LocalRunner
from crosstune.records.store import Store
from crosstune.records.types import Device
from crosstune.runtime import cpu
from crosstune.runtime.model import Model, load
from crosstune.search.finals import tournament, useful_seconds
from crosstune.search.tuner import Tuner
from crosstune.space.steps import Array

_FINALS_SHARE = 0.1  # Of the budget.
_LONGEST_FINALS_S = 40.0
_SHORTEST_SEARCH_S = 2.0  # About one batch.
_EXIT_S = 0.7
# The sketches that round differently enough to carry a sensitive model out of tolerance.
_LESS_EXACT = ("winograd",)


def _closing_s(tuner: Tuner, peer_s: float) -> float:
    """What the last comparison with ONNX Runtime and the exit take."""
    return peer_s + least_seconds(tuner.latency_s(), 2) + _EXIT_S


class Job:
    def __init__(
        self,
        source: Source,
        destination: Destination,
        device: Device,
        here: bool,
        settings: Settings,
        observer: Observer,
        budget: Budget,
    ) -> None:
        """`here` says whether this machine can run the device's code."""
        self._source, self._destination, self._device = source, destination, device
        self._here, self._gpu = here, device.kind == "gpu"
        self._threads = cpu.usable_cores() if self._gpu else device.threads
        self._settings, self._observer, self._budget = settings, observer, budget
        self._stage, self._learning_s = "", 0.0
        self._tuner: Tuner | None = None
        self._samples = sample_inputs(source, settings.seed)
        self._expected: list[Array] = []

    def run(self, store: Store) -> TuneResult:
        settings, device, budget = self._settings, self._device, self._budget
        with (
            budget.deferring_interrupt(),
            LocalRunner(device) as runner,
            LoweredFeatures() as lowered,
        ):
            self._report("importing")
            if settings.trials != 0:
                runner.start_timer()
            from crosstune.api import guidance, knowledge  # While the workers start.

            seed, name = settings.seed, os.fspath(settings.cost_model)
            base = knowledge.KnowledgeBase(
                store, seed, settings.learn, budget.was_interrupted, device.kind
            )
            cost_model, opening = guidance.open_guide(name, base, budget.seconds, seed, lowered)
            self._learning_s = knowledge.learning_seconds(budget.seconds) * base.learns
            network = import_network(self._source, self._gpu)
            start = time.monotonic()
            self._expected = peer.onnxruntime_call(self._source, self._samples, self._threads)()
            peer_s = time.monotonic() - start
            self._tuner = tuner = Tuner(
                network.kernels, device, runner, store, settings.trials, seed, self._report, opening
            )
            if tuner.trials_left():
                self._search(network, runner, tuner, cost_model, peer_s)
            self._report("building")
            model = self._checked_model(network, runner, tuner, publish=True)
            kernels = len(network.kernels)
            del network  # ONNX Runtime is about to load its own copy of the weights.
            if base.learns and tuner.trials:
                self._report("learning")
            left_s = min(self._learning_s, budget.remaining_s() - _closing_s(tuner, peer_s))
            learned = base.learn(tuner.earlier, tuner.fresh, tuner.winners(), left_s)

        comparison = self._comparison(model) if model else None
        return TuneResult(
            path=self._destination.path,
            checked=self._here,
            latency_s=comparison.latency_s("ours") if comparison else None,
            onnxruntime_latency_s=comparison.latency_s("theirs") if comparison else None,
            speedup=comparison.speedup("ours", "theirs") if comparison else None,
            elapsed_s=budget.elapsed_s(),
            trials=tuner.trials,
            trials_reused=tuner.trials_reused,
            kernels=kernels,
            cpu=cpu.processor_name() if self._gpu else device.name,
            gpu=device.name if self._gpu else None,
            target=device.isa,
            threads=self._threads,
            interrupted=budget.interrupted,
            learned=learned,
        )

    def _comparison(self, model: Model) -> Comparison:
        self._report("comparing")
        calls = {
            "ours": lambda: model.run(None, self._samples),
            "theirs": peer.onnxruntime_call(self._source, self._samples, self._threads),
        }
        hurried = self._budget.interrupted or self._settings.trials == 0
        spare_s = 0.0 if hurried else self._budget.remaining_s()
        return compare(calls, rounds=11, seconds=min(spare_s - _EXIT_S, 5.0))

    def _search(
        self,
        network: Network,
        runner: LocalRunner,
        tuner: Tuner,
        cost_model: CostModel,
        peer_s: float,
    ) -> None:
        """Spends what the budget leaves after the last steps, whose length a trial build shows."""
        self._report("measuring")
        budget = self._budget
        guess_s = 3 * peer_s + least_seconds(0, 2) + 1 + _EXIT_S
        tuner.start(lambda: budget.spent(guess_s))
        if budget.spent(2 * guess_s):
            return
        # A model that cannot match is refused now, and not when the budget is spent.
        self._report("checking")
        start = time.monotonic()
        self._checked_model(network, runner, tuner, publish=False)
        build_s = time.monotonic() - start
        end = budget.deadline - (1.3 * build_s + self._learning_s + _closing_s(tuner, peer_s))
        finals_s = min(_FINALS_SHARE * budget.seconds, _LONGEST_FINALS_S)
        finals_s = min(finals_s, useful_seconds(tuner.latency_s()))

        if tuner.trials_left() and end - time.monotonic() > _SHORTEST_SEARCH_S + finals_s:
            self._report("searching")
            tuner.search(cost_model, end - finals_s, budget.was_interrupted)
        finals_s = min(finals_s, end - time.monotonic())
        if not budget.interrupted and finals_s > 0.5:
            self._report("re-timing the finalists")
            tuner.crown(tournament(network, tuner.tasks, runner, finals_s, budget.was_interrupted))

    def _checked_model(
        self, network: Network, runner: LocalRunner, tuner: Tuner, publish: bool
    ) -> Model | None:
        """Builds the leaders into an artifact. If it can run here, it is loaded and checked."""
        source = self._source

        def attempt(barred: Collection[str]) -> Model | str | None:
            winners = {kernel: task.leader(barred) for kernel, task in tuner.tasks.items()}
            objects = runner.objects(winners)
            with self._destination.draft() as draft:
                programs = self._device, winners, objects
                write_artifact(draft, source, network, *programs, self._samples, self._here)
                draft.flush()
                if not self._here:
                    self._destination.publish(draft)
                    return None
                model = load(Path(f"/proc/self/fd/{draft.fileno()}"))
                try:
                    actual = model.run(None, self._samples)
                except UsageError as error:
                    return f"it fails on inputs that ONNX Runtime accepts ({error})"
                mismatch = peer.first_mismatch(source.output_names, actual, self._expected)
                if publish and not mismatch:
                    self._destination.publish(draft)
                return mismatch or model

        outcome = attempt(())
        inexact = any(task.leader().sketch in _LESS_EXACT for task in tuner.tasks.values())
        if isinstance(outcome, str) and inexact:
            outcome = attempt(_LESS_EXACT)
        if isinstance(outcome, str):
            raise MismatchError(
                f"{source.name}: {outcome}. {self._destination.path} was not written. Run this "
                "model in ONNX Runtime, or export it without the operator that is at fault."
            )
        return outcome

    def _report(self, stage: str = "") -> None:
        self._stage = stage or self._stage
        tasks = self._tuner.tasks.values() if self._tuner else ()
        rows = tuple(
            KernelProgress(
                task.kernel,
                task.calls,
                task.trials,
                task.best.latency_s if task.best else None,
                task.best.candidate.sketch if task.best else "",
            )
            for task in tasks
        )
        trials = self._tuner.trials if self._tuner else 0
        self._observer(Progress(self._stage, max(self._budget.remaining_s(), 0), trials, rows))
