"""Builds the leaders into an artifact, and checks it wherever it can run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from crosstune.api import peer
from crosstune.api.assemble import Variant, write_artifact
from crosstune.api.destination import Destination
from crosstune.api.history import History
from crosstune.api.placement import Placement
from crosstune.errors import MismatchError
from crosstune.measure.agent import Feed, Performance, performance
from crosstune.measure.runner import LiveRunner
from crosstune.records.types import Kernel
from crosstune.runtime.model import Model, load
from crosstune.search.task import Task

# The sketches that round differently enough to carry a sensitive model out of tolerance.
_LESS_EXACT = ("winograd",)
_TIMING_S = 1.0  # On another machine.


class Made(NamedTuple):
    model: Model | None = None  # If this machine is the device.
    latency_s: float | None = None  # If another one is.


class Check(NamedTuple):
    variant: Variant
    inputs: Feed
    expected: peer.Expected


@dataclass(frozen=True)
class Maker:
    checks: Sequence[Check]  # One for each set of shapes.
    place: Placement
    runner: LiveRunner
    destination: Destination
    history: History

    @property
    def checked_against(self) -> str | None:
        return self.checks[0].expected.by if self.place.machine else None

    def try_out(self, tasks: Mapping[Kernel, Task]) -> None:
        self._checked(tasks, publish=False)

    def publish(self, tasks: Mapping[Kernel, Task]) -> Made:
        return self._checked(tasks, publish=True)

    def _checked(self, tasks: Mapping[Kernel, Task], publish: bool) -> Made:
        outcome = self._attempt(tasks, (), publish)
        inexact = any(task.leader().sketch in _LESS_EXACT for task in tasks.values())
        if isinstance(outcome, str) and inexact:
            outcome = self._attempt(tasks, _LESS_EXACT, publish)
        if isinstance(outcome, str):
            raise MismatchError(
                f"{self.checks[0].variant.source.name}: {outcome}. {self.destination.path} was "
                "not written. Run this model in ONNX Runtime, or export it without the operator "
                "that is at fault."
            )
        return outcome

    def _attempt(
        self, tasks: Mapping[Kernel, Task], barred: Collection[str], publish: bool
    ) -> Made | str:
        """A text says what is wrong with it."""
        winners = {kernel: task.leader(barred) for kernel, task in tasks.items()}
        programs = self.place.device, winners, self.runner.objects(winners)
        with self.destination.draft() as draft:
            about = self.checked_against, self.history.data(winners)
            write_artifact(draft, [check.variant for check in self.checks], *programs, *about)
            draft.flush()
            made = self._check(draft, publish) if self.checked_against else Made()
            if publish and isinstance(made, Made):
                self.destination.publish(draft)
        return made

    def _check(self, draft: IO[bytes], timed: bool) -> Made | str:
        model = load(Path(f"/proc/self/fd/{draft.fileno()}")) if self.place.is_local else None
        runs = self._runs(model, draft, timed and self.place.real)
        total_s = 0.0
        for (variant, _, expected), run in zip(self.checks, runs, strict=True):
            if run.fault:
                return f"it fails on inputs that {expected.by} accepts ({run.fault})"
            if wrong := peer.first_mismatch(variant.source.output_names, run.outputs, *expected):
                return wrong
            total_s += run.latency_s or 0
        return Made(model if self.place.real else None, total_s or None)

    def _runs(self, model: Model | None, draft: IO[bytes], timed: bool) -> Iterable[Performance]:
        feeds = [check.inputs for check in self.checks]
        if model is None:
            draft.seek(0)
            return self.runner.perform(draft.read(), feeds, _TIMING_S if timed else None)
        return (performance(model, feed) for feed in feeds)
