"""One tuning run from import to artifact, within its budget."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from crosstune.check import reference
from crosstune.check.accuracy import OverBound
from crosstune.compiler import toolchain
from crosstune.compiler.lowered import LoweredFeatures
from crosstune.destination import Destination
from crosstune.frontend.decoder.finding import LanguageModel
from crosstune.frontend.ranges import Point
from crosstune.frontend.shapes import format_shape
from crosstune.frontend.source import Source
from crosstune.graph.network import Network
from crosstune.kernel.labels import layer_list
from crosstune.knowledge.base import KnowledgeBase, learning_seconds
from crosstune.knowledge.policy import open_policy
from crosstune.learn.model import CostModel
from crosstune.measure.agent import Feed
from crosstune.measure.compare import (
    Comparison,
    compare,
    in_turn,
    least_seconds,
    time_call,
)
from crosstune.records.store import Store
from crosstune.runtime import cpu
from crosstune.runtime.model import Model
from crosstune.search import dispatching
from crosstune.search.initialisers import by_estimate
from crosstune.search.ranged import RangedSearch
from crosstune.search.tournament import max_tournament_s, tournament
from crosstune.search.tuner import Tuner
from crosstune.sites.placement import Placement
from crosstune.sites.runner import LiveRunner
from crosstune.tuning.artifact_builder import ArtifactBuilder, Chooser
from crosstune.tuning.budget import Budget
from crosstune.tuning.drafts import Drafts, Winners
from crosstune.tuning.first_choices import FirstChoices
from crosstune.tuning.history import History
from crosstune.tuning.language.preparation import LanguagePreparation
from crosstune.tuning.preparation import Preparation
from crosstune.tuning.progress import KernelProgress, Observer, Progress
from crosstune.tuning.result import TuneResult
from crosstune.tuning.settings import Settings
from crosstune.tuning.variants import Opened

_FINALS_SHARE = 0.1  # Of the budget.
_LONGEST_FINALS_S = 40.0
_RACE_SHARE, _LONGEST_RACE_S = 0.03, 4.0
_LEAST_GAIN = 0.01  # That a run with no budget goes on for.
_RANGED_SHARE = 0.4  # That the first timings leave, for choosing and building many programs.
_SHORTEST_SEARCH_S = 2.0  # About one batch.
_EXIT_S = 0.7
_LATER_ERROR_SHARES = 0.6, 0.0  # Of the bound. With none of it, every layer is in float32.
_USUAL_COMPARISON_S = 5.0
_GRACE_S = 2.0  # A comparison that is this short is made even when the budget is spent.


def _closing_s(tuner: Tuner, peer_s: float) -> float:
    """What the last comparison with ONNX Runtime and the exit take."""
    latency_s = tuner.latency_s()  # ONNX Runtime's may be twice that.
    return peer_s + latency_s + least_seconds(1.5 * latency_s, 2) + _EXIT_S


def _leaders(tuner: Tuner, barred: Collection[str]) -> Winners:
    return {kernel: task.leader(barred) for kernel, task in tuner.tasks.items()}


class TuningRun:
    def __init__(
        self,
        opened: Sequence[Opened] | LanguageModel,
        destination: Destination,
        place: Placement,
        settings: Settings,
        observer: Observer,
        budget: Budget,
    ) -> None:
        self._destination, self._place = destination, place
        self._device, self._gpu = place.device, place.device.kind == "gpu"
        # ONNX Runtime's, which runs here.
        beside = place.is_local and place.real and not self._gpu
        self._threads = place.device.threads if beside else cpu.usable_cores()
        self._settings, self._observer, self._budget = settings, observer, budget
        self._stage, self._learning_s = "", 0.0
        self._tuner: Tuner | None = None
        self._opened = opened
        self._preparation = self._prepared(error_share=1.0)
        self._history: History | None = None
        self._gain: float | None = None

    def _prepared(self, error_share: float) -> Preparation | LanguagePreparation:
        settings = replace(self._settings, error_share=error_share * self._settings.error_share)
        if isinstance(self._opened, LanguageModel):
            return LanguagePreparation(self._opened, settings, self._place, self._threads)
        return Preparation(self._opened, settings, self._place, self._threads)

    def run(self, store: Store, compares: bool = True) -> TuneResult:
        """Unless it `compares`, the result is not timed here.

        If a build exceeds the bound on its error, the run starts again with wider layers. Its
        trials so far are in the store.
        """
        for error_share in _LATER_ERROR_SHARES:
            with contextlib.suppress(OverBound):
                return self._run(store, compares)
            self._preparation, self._gain = self._prepared(error_share), None
        return self._run(store, compares)

    def _run(self, store: Store, compares: bool) -> TuneResult:
        settings, device, budget = self._settings, self._device, self._budget
        with (
            budget.deferring_interrupt(),
            LiveRunner(device, self._place.site) as runner,
            LoweredFeatures() as lowered,
            ThreadPoolExecutor(1) as beside,
        ):
            self._report("importing")
            if settings.trials != 0:
                runner.start_timer()
            runtime = None if self._gpu else beside.submit(toolchain.compile_runtime, device.isa)
            seed, name = settings.seed, os.fspath(settings.cost_model)
            base = KnowledgeBase(
                store,
                seed=seed,
                learns=settings.learn,
                stop=budget.was_interrupted,
                kind=device.kind,
            )
            # A search loads torch here, while the workers start.
            cost_model, initialiser = open_policy(
                name, base, budget.seconds, seed, lowered, searches=settings.trials != 0
            )
            self._learning_s = learning_seconds(budget.seconds) * base.learns
            if runtime:
                runtime.result()
            drafts = Drafts(self._place, runner, self._destination)
            first = FirstChoices(
                initialiser, device, runner, store, budget, settings.trials is None
            )
            choosing = partial(self._report, "choosing precisions")
            checks = self._preparation.checks(drafts, first, choosing)
            # What is tuned for is one run at each set of shapes.
            main = [check for check in checks if not check.is_extra]
            network = Network(tuple(c for x in main for c in x.variant.network.calls), ())
            peer_s, by = sum(check.cases.first_s for check in main), main[0].cases.by
            feeds = [(x.source, x.cases.cases[0].inputs) for x in main]
            # A model that makes no first choices is untrained, and would choose no better here.
            score = dispatching.by_estimate if initialiser is by_estimate else cost_model.score
            typical = ranges.typical if (ranges := main[0].source.ranges) else ()
            ranged = RangedSearch(network, ranges, device, score) if ranges else None
            self._tuner = tuner = Tuner(
                ranged.kernels() if ranged else network.kernels,
                device,
                runner,
                store,
                most_trials=settings.trials,
                seed=seed,
                on_record=self._report,
                initialiser=first,
            )
            self._history = History(tuner, budget, typical)
            wanted, context = self._preparation.wanted, self._preparation.context
            builder = self._preparation.builder(checks, wanted, drafts, self._history)
            choose: Chooser = partial(ranged.winners, tuner) if ranged else partial(_leaders, tuner)
            spare_s = 3 * peer_s + least_seconds(0, 2) + 1 + _EXIT_S
            if tuner.trials_left():
                self._report("measuring")
                left_s = spare_s + budget.seconds * _RANGED_SHARE * bool(ranged)
                tuner.start(partial(budget.spent, left_s))
            if ranged:
                self._report("choosing packings")
                ranged.choose_packings(tuner, lambda: budget.spent(budget.seconds * _RANGED_SHARE))
            if tuner.trials_left() and not budget.spent(2 * spare_s):
                points = list(ranges.workload) if ranges else [()]
                choose = self._search(
                    network, points, runner, builder, choose, tuner, cost_model, peer_s, ranged
                )
            self._report("building")
            if not tuner.trials and not ranged:
                runner.build_ahead((kernel, x.leader()) for kernel, x in tuner.tasks.items())
            checked_against, accuracy, model, latency_s, rates = builder.publish(choose)
            kernels, blind_spot = len(network.kernels), builder.blind_spot
            layers = layer_list(call.kernel.at(typical) for call in network.calls)
            # ONNX Runtime is about to load its own copy of the weights.
            del network, checks, main, builder, ranged, choose
            if base.learns and tuner.trials:
                self._report("learning")
            left_s = min(self._learning_s, budget.remaining_s() - _closing_s(tuner, peer_s))
            learned = base.learn(tuner.earlier, tuner.fresh, tuner.winners(), left_s)

        with budget.deferring_interrupt():  # OUT is written, which the exit status has to say.
            comparison = self._comparison(model, feeds, by, peer_s) if model and compares else None
        paired = comparison if comparison and "theirs" in comparison.rounds_s else None
        machine, names = self._place.machine, [x.name for x in feeds[0][0].inputs]
        ranges = None if context else ranges  # Those of a step are no concern of the user's.
        host = machine.processor if machine else cpu.processor_name()
        return TuneResult(
            path=self._destination.path,
            checked=checked_against is not None,
            checked_against=checked_against,
            latency_s=comparison.latency_s("ours") if comparison else latency_s,
            onnxruntime_latency_s=paired.latency_s("theirs") if paired else None,
            speedup=paired.steady_speedup("ours", "theirs") if paired else None,
            elapsed_s=budget.elapsed_s(),
            trials=tuner.trials,
            trials_reused=tuner.trials_reused,
            kernels=kernels,
            shapes=len(feeds),
            cpu=host if self._gpu else device.name,
            gpu=device.name if self._gpu else None,
            target=device.isa,
            threads=self._threads if self._gpu else device.threads,
            interrupted=budget.interrupted,
            learned=learned,
            blind_spot=blind_spot,
            layers=layers,
            targets=(device.isa,),
            ranges=dict(zip(names, map(format_shape, ranges.taken), strict=True)) if ranges else {},
            typical_shapes={name: x.shape for name, x in feeds[0][1].items() if ranges},
            gain=self._gain,
            context=context,
            **(rates._asdict() if rates else {}),
            **accuracy._asdict(),
        )

    def _comparison(
        self, model: Model, feeds: Sequence[tuple[Source, Feed]], by: str, peer_s: float
    ) -> Comparison:
        self._report("comparing")
        calls = {"ours": in_turn([partial(model.run, None, feed) for _, feed in feeds])}
        latency_s, budget = time_call(calls["ours"]), self._budget
        end = budget.deadline - _EXIT_S
        if budget.interrupted:
            end = min(end, time.monotonic() + _USUAL_COMPARISON_S)
        # Loading ONNX Runtime runs it once, and the shortest comparison runs each once more.
        if peer_s + 3 * latency_s > max(end - time.monotonic(), _GRACE_S):
            if by == reference.RUNTIME:
                warnings.warn(
                    "No time is left to compare its speed with ONNX Runtime's. "
                    "`crosstune bench OUT --against MODEL` does that.",
                    stacklevel=1,
                )
            return Comparison({"ours": [latency_s]})
        if by == reference.RUNTIME:
            calls["theirs"] = in_turn(
                [reference.onnxruntime_call(*pair, self._threads) for pair in feeds]
            )
        hurried = budget.interrupted or self._settings.trials == 0
        seconds = min(
            end - time.monotonic(), max(_USUAL_COMPARISON_S, least_seconds(3 * latency_s, 2))
        )
        return compare(calls, 11, seconds, until_steady=hurried)

    def _search(
        self,
        network: Network,
        points: Sequence[Point],
        runner: LiveRunner,
        builder: ArtifactBuilder,
        choose: Chooser,
        tuner: Tuner,
        cost_model: CostModel,
        peer_s: float,
        ranged: RangedSearch | None,
    ) -> Chooser:
        """Spends what the budget leaves after the last steps, whose length a trial build shows.

        The finalists race within the `network`, at each of the `points`. The result then races
        against the trial build, and the faster is what it gives.
        """
        budget = self._budget
        # A model that cannot match is refused now, and not when the budget is spent.
        self._report("checking")
        start = time.monotonic()
        first, barred = builder.try_out(choose)
        build_s = time.monotonic() - start
        race_s = max(min(_RACE_SHARE * budget.seconds, _LONGEST_RACE_S), 6 * tuner.latency_s())
        end = budget.deadline - (
            1.6 * build_s + race_s + self._learning_s + _closing_s(tuner, peer_s)
        )
        finals_s = min(_FINALS_SHARE * budget.seconds, _LONGEST_FINALS_S)
        finals_s = min(finals_s, max_tournament_s(tuner.latency_s()) * len(points))

        if tuner.trials_left() and end - time.monotonic() > _SHORTEST_SEARCH_S + finals_s:
            self._report("searching")
            least_gain, stop = _LEAST_GAIN * self._settings.ends_early, budget.was_interrupted
            if ranged:
                ranged.settle_packings(tuner, cost_model, end - finals_s, stop, least_gain)
            tuner.search(cost_model, end - finals_s, stop, least_gain)
        elif ranged:
            ranged.keep_to_packings(tuner)
        if self._settings.ends_early:  # The last steps keep their shares, of a shorter run.
            finals_s = min(finals_s, _FINALS_SHARE * budget.elapsed_s())
            self._learning_s *= budget.elapsed_s() / budget.seconds
        finals_s = min(finals_s, end - time.monotonic())
        if not budget.interrupted and finals_s > 0.5:
            self._report("re-timing the finalists")
            for point in points:
                share_s, stop = finals_s / len(points), budget.was_interrupted
                tuner.set_winners(tournament(network, tuner.tasks, runner, share_s, stop, point))
        last = choose(barred)
        if last == first:
            self._gain = 1.0 if tuner.trials else None
        elif not budget.spent(race_s):
            self._report("racing the first build")
            self._gain = max(builder.race(first, last, race_s), 1.0)
        best = first if self._gain == 1 else last

        def chosen(own: Collection[str]) -> Winners:
            if set(own) <= set(barred):
                return best
            self._gain = None  # What raced has failed its check.
            return choose(own)

        return chosen

    def _report(self, stage: str = "") -> None:
        self._stage = stage or self._stage
        if self._history:
            self._history.note()
        tasks = self._tuner.tasks.values() if self._tuner else ()
        usual_s = self._tuner.usual_reference_s if self._tuner else 1.0
        rows = tuple(
            KernelProgress(
                task.kernel,
                task.calls,
                task.trials,
                task.best_cost * usual_s if task.best else None,
                task.best.candidate.sketch if task.best else "",
            )
            for task in tasks
        )
        trials = self._tuner.trials if self._tuner else 0
        self._observer(Progress(self._stage, max(self._budget.remaining_s(), 0), trials, rows))
