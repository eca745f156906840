"""Builds the leaders into an artifact, and checks it wherever it can run."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from crosstune.arrays import Array
from crosstune.check import locate, verdict
from crosstune.check.cases import Cases
from crosstune.compiler.assemble import Variant, write_artifact
from crosstune.destination import Destination
from crosstune.errors import MismatchError
from crosstune.frontend.importer import import_network
from crosstune.frontend.source import Source
from crosstune.frontend.support import describe_node
from crosstune.kernel.types import Kernel
from crosstune.measure.agent import Feed, ModelRun, run_once
from crosstune.records.types import Candidate
from crosstune.runtime.model import Model, load
from crosstune.search.initialisers import by_estimate
from crosstune.search.task import Task
from crosstune.sites.placement import Placement
from crosstune.sites.runner import LiveRunner
from crosstune.space.candidates import Space
from crosstune.tuning.history import History

# The sketches that round differently enough to carry a sensitive model out of tolerance.
_LESS_EXACT = ("winograd",)
_TIMING_S = 1.0  # On another machine.

Winners = Mapping[Kernel, Candidate]


class CheckedModel(NamedTuple):
    checked_against: str | None = None
    model: Model | None = None  # If this machine is the device.
    latency_s: float | None = None  # If another one is.


class Check(NamedTuple):
    variant: Variant
    cases: Cases


@dataclass(frozen=True)
class ArtifactBuilder:
    """Raises MismatchError for a model that is wrong."""

    checks: Sequence[Check]  # One for each set of shapes.
    place: Placement
    runner: LiveRunner
    destination: Destination
    history: History

    def try_out(self, tasks: Mapping[Kernel, Task]) -> None:
        self._build(tasks, publish=False)

    def publish(self, tasks: Mapping[Kernel, Task]) -> CheckedModel:
        checked = self._build(tasks, publish=True)
        if self.blind_spot:
            warnings.warn(
                f"{self.destination.path} is not checked: {self.blind_spot}. Tune it again with "
                "--inputs, and real inputs that give ordinary outputs.",
                stacklevel=1,
            )
        return checked

    @property
    def blind_spot(self) -> str | None:
        spots = (check.cases.blind_spot for check in self.checks if self.place.machine)
        return next(filter(None, spots), None)

    def _build(self, tasks: Mapping[Kernel, Task], publish: bool) -> CheckedModel:
        inexact = any(task.leader().sketch in _LESS_EXACT for task in tasks.values())
        try:
            if inexact:
                with contextlib.suppress(verdict.Mismatch):
                    return self._attempt(_leaders(tasks, ()), publish)
            winners = _leaders(tasks, _LESS_EXACT)
            return self._attempt(winners, publish)
        except verdict.Mismatch as failure:
            raise MismatchError(
                f"{failure.source.name}: {failure}.{self._culprit(failure, winners)} "
                f"{self.destination.path} was not written. Run this model in ONNX Runtime, or "
                "export it without the operator that is at fault."
            ) from None

    def _attempt(self, winners: Winners, publish: bool) -> CheckedModel:
        variants, history = [check.variant for check in self.checks], self.history.data(winners)
        provable = self.place.machine and not self.blind_spot
        by = self.checks[0].cases.by if provable else None
        with self._drafted(variants, winners, by, history) as draft:
            checked = self._check(draft, by, publish) if self.place.machine else CheckedModel()
            if publish and checked.checked_against == by:
                self.destination.publish(draft)
        if publish and checked.checked_against != by:  # The manifest has to name whose it matched.
            with self._drafted(variants, winners, checked.checked_against, history) as draft:
                self.destination.publish(draft)
        return checked

    @contextlib.contextmanager
    def _drafted(
        self, variants: Sequence[Variant], winners: Winners, *about: Any
    ) -> Iterator[IO[bytes]]:
        objects = self.runner.objects(winners)
        with self.destination.draft() as draft:
            write_artifact(draft, variants, self.place.device, winners, objects, *about)
            draft.flush()
            yield draft

    def _check(self, draft: IO[bytes], by: str | None, timed: bool) -> CheckedModel:
        model, runs = self._run(draft, [case.inputs for x in self.checks for case in x.cases.cases])
        results = (run.fault or run.outputs for run in runs)
        for variant, cases in self.checks:
            matched = verdict.judge_all(
                variant.source, cases, itertools.islice(results, len(cases.cases))
            )
            by = matched if by and matched == verdict.FLOAT64 else by
        if model or not (timed and self.place.real):
            return CheckedModel(by, model if self.place.real else None)
        _, runs = self._run(draft, [x.cases.cases[0].inputs for x in self.checks], _TIMING_S)
        return CheckedModel(by, None, sum(run.latency_s or 0 for run in runs))

    def _run(
        self, draft: IO[bytes], feeds: Sequence[Feed], timing_s: float | None = None
    ) -> tuple[Model | None, Iterable[ModelRun]]:
        if self.place.is_local:
            model = load(Path(f"/proc/self/fd/{draft.fileno()}"))
            return model, (run_once(model, feed) for feed in feeds)
        draft.seek(0)
        return None, self.runner.run_model(draft.read(), feeds, timing_s)

    def _culprit(self, failure: verdict.Mismatch, winners: Winners) -> str:
        """A sentence that names the first node that is wrong."""
        device, inputs = self.place.device, failure.case.inputs

        def run(part: Source) -> Sequence[Array]:
            network = import_network(part, device.kind == "gpu")
            own = {k: winners.get(k) or _first_choice(Space(k, device)) for k in network.kernels}
            with self._drafted([Variant(part, network, inputs)], own) as draft:
                (result,) = self._run(draft, [inputs])[1]
            if result.fault:
                raise MismatchError(result.fault)
            return result.outputs

        with contextlib.suppress(Exception):  # The mismatch is what the user has to hear of.
            if node := locate.first_wrong_node(failure.source, failure.case, run):
                return f" The first wrong values are those of {describe_node(node)}."
        return ""


def _leaders(tasks: Mapping[Kernel, Task], barred: Collection[str]) -> Winners:
    return {kernel: task.leader(barred) for kernel, task in tasks.items()}


def _first_choice(space: Space) -> Candidate:
    return next(
        candidate for candidate in by_estimate(space) if candidate.sketch not in _LESS_EXACT
    )
