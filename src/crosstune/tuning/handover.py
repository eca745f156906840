"""Tunes a model that cannot be compiled whole: its pieces one by one, and then the cut."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from crosstune.check import reference
from crosstune.check.reference import Feed
from crosstune.compiler.assemble import heading
from crosstune.destination import Destination, Withheld
from crosstune.errors import MismatchError, ModelError
from crosstune.files import scratch_folder
from crosstune.frontend.ranges import covering
from crosstune.frontend.refusal import Unsupported
from crosstune.frontend.shapes import format_shape
from crosstune.frontend.source import Source
from crosstune.measure.compare import Comparison, compare
from crosstune.partition import tracing
from crosstune.partition.assignment import assign
from crosstune.partition.feeds import candidate_feeds
from crosstune.partition.graph_files import GraphFile, WholeGraph
from crosstune.partition.layout import Layout
from crosstune.partition.pieces import Piece, cut, handed_over
from crosstune.partition.whole_check import errors_in_parts, is_wrong_in_parts
from crosstune.partition.writer import Native, write_parts
from crosstune.records.store import Store
from crosstune.runtime import cpu
from crosstune.runtime.artifact import read_artifact
from crosstune.runtime.handed_over import by_reason, native_share
from crosstune.runtime.loading import load
from crosstune.runtime.manifest import Accuracy
from crosstune.sites.placement import Placement
from crosstune.tuning import calibration
from crosstune.tuning.budget import Budget
from crosstune.tuning.cut_races import faster_pieces, time_shares
from crosstune.tuning.handover_inputs import Feeds, bounded_feeds
from crosstune.tuning.preparation import wanted_accuracy
from crosstune.tuning.progress import Observer, Progress
from crosstune.tuning.result import TuneResult
from crosstune.tuning.run import TuningRun
from crosstune.tuning.settings import Settings
from crosstune.tuning.variants import Opened

_TRACING_SHARE, _CHECKING_SHARE, _RACE_SHARE = 0.03, 0.01, 0.04  # Of the budget.
_RACE_S, _RUNS_IN_A_RACE = 3.0, 14
_LEAST_PIECE_S = 15.0  # Even a small one has to be built and checked.
_WRITING_S, _WIDENING_S = 3.0, 60.0
_MARGINS = 0.9, 0.5, 0.0  # Of the bound, for each round of widening. The last leaves float32 alone.
_MAGNIFIED = "the rest of the model magnifies its rounding"


class _Job(NamedTuple):
    """What a native piece is tuned from."""

    opened: Sequence[Opened]
    settings: Settings


class Handover:
    def __init__(
        self,
        opened: Sequence[Opened],
        destination: Destination,
        place: Placement,
        settings: Settings,
        observer: Observer,
        budget: Budget,
    ) -> None:
        self._destination, self._place, self._settings = destination, place, settings
        self._observer, self._budget = observer, budget
        self._source = _one_source([source for source, _ in opened])
        self._given = [feed for _, feed in opened if feed is not None]
        self._wanted = wanted_accuracy(settings, self._source, place)
        (self._calibration,) = calibration.read_feeds(settings.calibrate, [self._source])
        self._is_here = place.is_local and place.real
        self._natives: dict[tuple[int, ...], Native] = {}
        self._results: dict[tuple[int, ...], TuneResult] = {}
        self._jobs: dict[tuple[int, ...], _Job] = {}

    def run(self, refusal: str) -> TuneResult:
        """`refusal` says why it cannot be compiled whole."""
        budget, threads = self._budget, self._place.device.threads
        with scratch_folder() as folder, ExitStack() as stack:
            self._report("cutting the model")
            whole, seconds = WholeGraph(self._source), _TRACING_SHARE * budget.seconds
            others = candidate_feeds(whole, self._given, self._settings.seed)
            try:
                trace = tracing.trace(whole, folder, self._given, others, threads, seconds)
            except tracing.CannotRun as error:
                hint = "" if self._given else " If it needs real inputs, give them with --inputs."
                raise ModelError(
                    f"{refusal} ONNX Runtime cannot run it either ({error}).{hint}"
                ) from None
            assignment = assign(whole, trace)
            layout = Layout(whole, trace, assignment, folder, threads)
            pieces = layout.runnable(layout.passable(cut(whole, assignment, trace.times_s)))
            race_s = min(_RUNS_IN_A_RACE * trace.runs_s[0], _RACE_SHARE * budget.seconds)
            race_s = max(race_s, _RACE_S) * self._is_here
            with budget.deferring_interrupt():
                feeds, measured = self._feeds(layout, pieces), None
                pieces = self._tuned(layout, pieces, feeds, race_s, stack)
                if self._is_here:
                    self._report("measuring the cut")
                    count = sum(piece.is_native for piece in pieces)
                    pieces = faster_pieces(layout, pieces, self._natives, count * race_s)
                    self._report("checking")
                    if self._wanted.max_error is None:
                        pieces = self._right_as_a_whole(layout, pieces)
                    else:
                        pieces, measured = self._within_bound(layout, pieces, feeds, stack)
                return self._published(layout, pieces, self._accuracy(measured, feeds), race_s)

    def _feeds(self, layout: Layout, pieces: Sequence[Piece]) -> Feeds:
        seconds = max(_CHECKING_SHARE * self._budget.seconds, 1.0)
        traced = layout.trace.affordable(max(len(self._given), 1), seconds)
        if self._wanted.max_error is None or not any(piece.is_native for piece in pieces):
            return Feeds(traced)
        return bounded_feeds(layout, traced, self._given, self._calibration, self._settings.seed)

    def _tuned(
        self, layout: Layout, pieces: list[Piece], feeds: Feeds, race_s: float, stack: ExitStack
    ) -> list[Piece]:
        """The native ones share the time that the races leave, by what each costs."""
        waiting = sorted((x for x in pieces if x.is_native), key=layout.time_s)
        while len(waiting) > 1 and 2 * len(waiting) * _LEAST_PIECE_S > self._budget.remaining_s():
            pieces = handed_over(pieces, waiting.pop(0), "the budget has no time for its piece")
        if not waiting:
            return pieces
        files = dict(zip((x.nodes for x in pieces), layout.files(pieces), strict=True))
        reached = list(layout.reached(pieces, map(dict, [*feeds.checking, *feeds.choosing])))
        count = len(feeds.checking)
        feeds = feeds._replace(checking=reached[:count], choosing=reached[count:])
        end = self._budget.deadline - 1.3 * race_s * (len(waiting) + 1) - _WRITING_S
        costs_s = list(map(layout.time_s, waiting))
        for done, piece in enumerate(waiting):
            spare_s = end - time.monotonic() - _LEAST_PIECE_S * len(costs_s[done:])
            seconds = _LEAST_PIECE_S + spare_s * costs_s[done] / sum(costs_s[done:])
            try:
                self._jobs[piece.nodes] = self._job(layout, files[piece.nodes], feeds)
                self._tune(piece, stack, share_s=max(seconds, 1e-3), trials=self._trials_left())
            except (ModelError, MismatchError) as error:
                reason = error.reason if isinstance(error, Unsupported) else "it failed its check"
                if not isinstance(error, Unsupported):
                    cause = str(error).partition(f" {self._destination.path} was not written")[0]
                    warnings.warn(f"A native piece is handed over. {cause}", stacklevel=1)
                pieces = handed_over(pieces, piece, f"its piece cannot be native: {reason}")
        return pieces

    def _job(self, layout: Layout, file: GraphFile, reached: Feeds) -> _Job:
        """`reached` has the values that the model's feeds give on their way to the piece."""
        source = layout.source(file)

        def fitting(values: Sequence[Feed]) -> list[Feed]:
            feeds = ({name: found[name] for name in file.inputs} for found in values)
            return [feed for feed in feeds if calibration.fits(feed, source)]

        if not (checking := fitting(reached.checking)):
            raise Unsupported("the shapes that reach it are not steady")
        settings = replace(self._settings, precision=None, max_error=None, calibrate=None)
        is_narrow = (
            self._settings.precision not in (None, "float32") or source.precision != "float32"
        )
        if self._wanted.max_error is not None and is_narrow and source.precision != "int8":
            settings = replace(
                self._settings,
                max_error=self._wanted.max_error,
                calibrate=fitting(reached.choosing) or None,
                reached_from=reached.choosing_kind,
            )
        return _Job([(source, dict(feed)) for feed in checking], settings)

    def _tune(self, piece: Piece, stack: ExitStack, **changes: Any) -> None:
        """Tunes a native piece, with those changes to its settings."""
        opened, settings = self._jobs[piece.nodes]
        settings = replace(settings, **changes)
        budget = Budget(settings.budget_s, time.monotonic())
        kept = Withheld(self._destination, stack)
        budget.interrupted = self._budget.interrupted
        try:
            with Store() as store:
                run = TuningRun(opened, kept, self._place, settings, self._observer, budget)
                result = run.run(store, compares=False)
        finally:
            self._budget.interrupted |= budget.interrupted
        if earlier := self._results.get(piece.nodes):
            result = replace(
                earlier, layers=result.layers, kernels=result.kernels, error=result.error
            )
        self._results[piece.nodes] = result
        self._natives[piece.nodes] = Native(opened[0][0], kept.kept)

    def _right_as_a_whole(self, layout: Layout, pieces: list[Piece]) -> list[Piece]:
        """Hands over the native pieces whose rounding the rest turns into a wrong output."""
        if self._source.precision != "float32":  # Two right quantised programs drift apart.
            return pieces
        is_wrong = partial(is_wrong_in_parts, layout, feed=layout.trace.feeds[0])
        while (native := [x for x in pieces if x.is_native]) and is_wrong(pieces, self._natives):
            alone = (x for x in native if is_wrong(pieces, {x.nodes: self._natives[x.nodes]}))
            pieces = handed_over(pieces, next(alone, native[0]), _MAGNIFIED)
        return pieces

    def _within_bound(
        self, layout: Layout, pieces: list[Piece], feeds: Feeds, stack: ExitStack
    ) -> tuple[list[Piece], float | None]:
        """Widens layers until the model's own outputs keep the bound. Returns their error too."""
        assert self._wanted.max_error
        groups = [list(map(dict, group)) for group in (feeds.checking, *feeds.at_other_sizes)]
        margins = list(_MARGINS)
        while native := [x for x in pieces if x.is_native]:
            errors = errors_in_parts(layout, pieces, self._natives, groups)
            if max(errors) <= self._wanted.max_error:
                return pieces, errors[0]
            narrow = [x for x in native if _has_narrow_layers(self._results[x.nodes])]
            if not (narrow and margins):
                pieces = handed_over(pieces, native[0], _MAGNIFIED)
                continue
            margin = margins.pop(0)
            for piece in narrow:  # Its own error has to fall as far as the model's has to.
                share = margin * (self._results[piece.nodes].error or 0) / max(errors)
                self._tune(piece, stack, share_s=_WIDENING_S, trials=0, error_share=share)
        return pieces, None

    def _accuracy(self, error: float | None, feeds: Feeds) -> Accuracy:
        if error is None:
            return self._wanted
        if not feeds.are_real:
            return self._wanted._replace(error_inputs="generated")
        return self._wanted._replace(error=error, error_inputs="real")

    def _trials_left(self) -> int | None:
        most, done = self._settings.trials, sum(x.trials for x in self._results.values())
        return None if most is None else max(most - done, 0)

    def _published(
        self, layout: Layout, pieces: Sequence[Piece], accuracy: Accuracy, race_s: float
    ) -> TuneResult:
        source, device, natives = self._source, self._place.device, self._natives
        results = [self._results[x.nodes] for x in pieces if x.is_native]
        if self._is_here and results:
            shares = time_shares(layout, pieces, natives)
        else:
            costs_s = [max(layout.time_s(piece), 1e-9) for piece in pieces]
            shares = [cost_s / sum(costs_s) for cost_s in costs_s]
        if results and not self._is_here:
            warnings.warn(
                "The cut between native code and ONNX Runtime is not measured, since the model is "
                "for another machine. There, `crosstune bench OUT --against MODEL` times it.",
                stacklevel=1,
            )
        by = reference.RUNTIME if all(x.checked for x in results) else None
        extensions = set[str]()
        for native in (natives[x.nodes] for x in pieces if x.is_native):
            with read_artifact(native.path) as artifact:
                extensions.update(cpu.split_target(artifact.manifest["target"])[1])
        about, race = heading(source, device, extensions, by, accuracy), None
        generated = candidate_feeds(layout.whole, (), self._settings.seed)
        sample = next(generated) if self._given else layout.trace.feeds[0]
        with self._destination.draft() as draft:
            parts = write_parts(draft, layout, pieces, natives, shares, about, sample)
            draft.flush()
            if self._is_here:
                race = self._beside_onnxruntime(f"/proc/self/fd/{draft.fileno()}", layout, race_s)
            self._destination.publish(draft)
        names, ranges, feed = [x.name for x in source.inputs], source.ranges, layout.trace.feeds[0]
        gains = [self._results[x.nodes].gain if x.is_native else None for x in pieces]
        return TuneResult(
            path=self._destination.path,
            checked=by is not None,
            checked_against=by,
            latency_s=race.latency_s("ours") if race else None,
            onnxruntime_latency_s=race.latency_s("theirs") if race else None,
            speedup=race.steady_speedup("ours", "theirs") if race else None,
            elapsed_s=self._budget.elapsed_s(),
            trials=sum(x.trials for x in self._results.values()),
            trials_reused=sum(x.trials_reused for x in self._results.values()),
            kernels=sum(x.kernels for x in results),
            shapes=1,
            cpu=device.name,
            gpu=None,
            target=device.isa,
            threads=device.threads,
            interrupted=self._budget.interrupted,
            learned=any(x.learned for x in self._results.values()),
            blind_spot=next((x.blind_spot for x in results if x.blind_spot), None),
            layers=tuple(layer for x in results for layer in x.layers),
            targets=(device.isa,),
            ranges=dict(zip(names, map(format_shape, ranges.taken), strict=True)) if ranges else {},
            typical_shapes={name: getattr(feed[name], "shape", ()) for name in names if ranges},
            native_share=native_share(parts),
            handed_over=by_reason(parts),
            gain=statistics.fmean([x or 1 for x in gains], shares) if any(gains) else None,
            **accuracy._asdict(),
        )

    def _beside_onnxruntime(self, path: str, layout: Layout, seconds: float) -> Comparison:
        self._report("comparing")
        source, feed = self._source, layout.trace.feeds[0]
        ours = partial(load(path, threads=layout.threads).run, None, feed)
        theirs = reference.onnxruntime_call(source, feed, layout.threads)
        ours()
        return compare({"ours": ours, "theirs": theirs}, 11, seconds, until_steady=True)

    def _report(self, stage: str) -> None:
        trials = sum(result.trials for result in self._results.values())
        self._observer(Progress(stage, max(self._budget.remaining_s(), 0), trials, ()))


def _has_narrow_layers(result: TuneResult) -> bool:
    return bool(result.max_error) and any(x.precision != "float32" for x in result.layers)


def _one_source(sources: Sequence[Source]) -> Source:
    """A list of shapes becomes the ranges that cover it, and no input's values are fixed."""
    if len({source.path for source in sources}) > 1:
        raise ModelError(
            f"{sources[0].name}: it needs ONNX Runtime, and is another graph at each of these "
            "shapes. Give one shape, or ranges."
        )
    first = replace(sources[0], inputs=tuple(replace(x, fixed=None) for x in sources[0].inputs))
    first, names = replace(first, refusal=None), [x.name for x in first.inputs]
    ranges = covering(names, [[x.shape for x in source.inputs] for source in sources])
    return first.with_ranges(ranges) if ranges else first
