"""Builds the leaders into an artifact, and checks it wherever it can run."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, NamedTuple

from crosstune.arrays import Array
from crosstune.check import accuracy, layerwise, locate, verdict
from crosstune.check.cases import Cases
from crosstune.compiler.assemble import Variant
from crosstune.errors import MismatchError
from crosstune.frontend.importer import import_network
from crosstune.frontend.source import Source
from crosstune.frontend.support import describe_node
from crosstune.measure.language import Rates
from crosstune.runtime.manifest import Accuracy
from crosstune.runtime.model import Model
from crosstune.tuning.drafts import LESS_EXACT, Build, Drafts, Winners
from crosstune.tuning.history import History

_TIMING_S = 1.0  # On another machine.
_WIDEN = "No wider layers keep that bound, so raise --max-error."


class CheckedModel(NamedTuple):
    checked_against: str | None
    accuracy: Accuracy
    model: Model | None = None  # If this machine is the device.
    latency_s: float | None = None  # If another one is.
    rates: Rates | None = None  # Of a language model.


class Check(NamedTuple):
    variant: Variant
    source: Source  # The variant's, or that at fixed sizes within its ranges.
    cases: Cases
    is_extra: bool = False  # It is at an unusual size, whose error is bounded but not reported.


Chooser = Callable[[Collection[str]], Winners]  # From any sketch but those.


@dataclass(frozen=True)
class ArtifactBuilder:
    """Raises MismatchError for a model that is wrong."""

    checks: Sequence[Check]
    wanted: Accuracy
    drafts: Drafts
    history: History

    def try_out(self, choose: Chooser) -> tuple[Winners, Collection[str]]:
        """Those that passed, and the sketches that were barred for that."""
        return self._build(choose, publish=False)[1:]

    def race(self, first: Winners, last: Winners, seconds: float) -> float:
        """The last build's speed over the first one's."""
        main = [check for check in self.checks if not check.is_extra]
        variants, feeds = [x.variant for x in main], [x.cases.cases[0].inputs for x in main]
        return self.drafts.race(Build(variants, first), Build(variants, last), feeds, seconds)

    def publish(self, choose: Chooser) -> CheckedModel:
        checked = self._build(choose, publish=True)[0]
        if self.blind_spot:
            warnings.warn(
                f"{self.drafts.destination.path} is not checked: {self.blind_spot}. Tune it again "
                "with --inputs, and real inputs that give ordinary outputs.",
                stacklevel=1,
            )
        return checked

    @property
    def blind_spot(self) -> str | None:
        spots = (check.cases.blind_spot for check in self.checks if self.drafts.place.machine)
        return next(filter(None, spots), None)

    def _build(
        self, choose: Chooser, publish: bool
    ) -> tuple[CheckedModel, Winners, Collection[str]]:
        barred: Collection[str] = ()
        winners = choose(barred)
        try:
            if any(choice.sketch in LESS_EXACT for choice in winners.values()):
                with contextlib.suppress(verdict.Mismatch):
                    return self._attempt(winners, publish), winners, barred
                winners = choose(barred := LESS_EXACT)
            return self._attempt(winners, publish), winners, barred
        except verdict.Mismatch as failure:
            raise MismatchError(
                f"{failure.source.name}: {failure}.{self._culprit(failure, winners)} "
                f"{self.drafts.destination.path} was not written. Run this model in ONNX Runtime, "
                "or export it without the operator that is at fault."
            ) from None

    def _attempt(self, winners: Winners, publish: bool) -> CheckedModel:
        variants, history = (
            [x.variant for x in self.checks if not x.is_extra],
            self.history.data(winners),
        )
        drafts, runs = self.drafts, self.drafts.place.machine
        by = self.checks[0].cases.by if runs and not self.blind_spot else None
        claimed = CheckedModel(by, self.wanted)
        with drafts.written(variants, winners, *claimed[:2], history) as draft:
            checked = self._check(draft, by, publish) if runs else claimed
            if checked.accuracy.error_inputs == "generated":  # That is not the model's error.
                checked = checked._replace(accuracy=checked.accuracy._replace(error=None))
            if publish and checked[:2] == claimed[:2]:
                drafts.destination.publish(draft)
        if publish and checked[:2] != claimed[:2]:  # The manifest has to say what was found.
            with drafts.written(variants, winners, *checked[:2], history) as draft:
                drafts.destination.publish(draft)
        return checked

    def _check(self, draft: IO[bytes], by: str | None, timed: bool) -> CheckedModel:
        feeds = [case.inputs for x in self.checks for case in x.cases.cases]
        model, runs = self.drafts.run(draft, feeds)
        results, found, real = iter(runs), self.wanted, True
        for _, source, cases, is_extra in self.checks:
            own = itertools.islice(results, len(cases.cases))
            if found.max_error is not None:
                with self._refusing(
                    source, f"That was on {cases.cases[0].kind}. " * is_extra + _WIDEN
                ):
                    outputs = (run.fault or run.outputs for run in own)
                    error = accuracy.require_within(source, cases, outputs, found.max_error)
                if is_extra:
                    continue
                real = real and cases.are_real
                found = found._replace(
                    error=max(error, found.error or 0.0),
                    error_inputs="real" if real else "generated",
                )
            elif source.precision == "int8":
                with self._refusing(source, "Run this model in ONNX Runtime."):
                    layerwise.judge_all(
                        source, cases, (x.fault or (x.outputs, x.probes) for x in own)
                    )
            else:
                matched = verdict.judge_all(
                    source, cases, (run.fault or run.outputs for run in own)
                )
                by = matched if by and matched == verdict.FLOAT64 else by
        is_device = self.drafts.place.real
        if model or not (timed and is_device):
            return CheckedModel(by, found, model if is_device else None)
        feeds = [x.cases.cases[0].inputs for x in self.checks if not x.is_extra]
        _, runs = self.drafts.run(draft, feeds, _TIMING_S)
        return CheckedModel(by, found, None, sum(run.latency_s or 0 for run in runs))

    @contextlib.contextmanager
    def _refusing(self, source: Source, remedy: str) -> Iterator[None]:
        try:
            yield
        except MismatchError as failure:
            path = self.drafts.destination.path
            kernels = (kernel for x in self.checks for kernel in x.variant.network.kernels)
            may_widen = any(kernel.precision != "float32" for kernel in kernels)
            is_over = may_widen and isinstance(failure, accuracy.OverBound)
            kind = accuracy.OverBound if is_over else MismatchError
            raise kind(f"{source.name}: {failure}. {path} was not written. {remedy}") from None

    def _culprit(self, failure: verdict.Mismatch, winners: Winners) -> str:
        """A sentence that names the first node that is wrong."""
        device, inputs = self.drafts.place.device, failure.case.inputs

        def run(part: Source) -> Sequence[Array]:
            part = replace(part, ranges=None)
            variant = Variant(part, import_network(part, device), inputs)
            (result,) = self.drafts.run_untuned(variant, [inputs], winners)
            if result.fault:
                raise MismatchError(result.fault)
            return result.outputs

        with contextlib.suppress(Exception):  # The mismatch is what the user has to hear of.
            if node := locate.first_wrong_node(failure.source, failure.case, run):
                return f" The first wrong values are those of {describe_node(node)}."
        return ""
