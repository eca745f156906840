"""Builds the leaders into an artifact, and checks it wherever it can run."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from crosstune.api import peer
from crosstune.api.assemble import Variant, write_artifact
from crosstune.api.destination import Destination
from crosstune.api.history import History
from crosstune.api.placement import Placement
from crosstune.errors import MismatchError, UsageError
from crosstune.measure.agent import Performance
from crosstune.measure.runner import LiveRunner
from crosstune.records.types import Kernel
from crosstune.runtime.model import Model, load
from crosstune.search.task import Task
from crosstune.space.steps import Array

# The sketches that round differently enough to carry a sensitive model out of tolerance.
_LESS_EXACT = ("winograd",)
_TIMING_S = 1.0  # On another machine.


class Made(NamedTuple):
    model: Model | None = None  # If this machine is the device.
    latency_s: float | None = None  # If another one is.


class Check(NamedTuple):
    inputs: Mapping[str, Array]
    expected: peer.Expected


@dataclass(frozen=True)
class Maker:
    variants: Sequence[Variant]
    checks: Sequence[Check]  # One for each.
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
                f"{self.variants[0].source.name}: {outcome}. {self.destination.path} was not "
                "written. Run this model in ONNX Runtime, or export it without the operator that "
                "is at fault."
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
            write_artifact(draft, self.variants, *programs, *about)
            draft.flush()
            made = self._check(draft, publish) if self.checked_against else Made()
            if publish and isinstance(made, Made):
                self.destination.publish(draft)
        return made

    def _check(self, draft: IO[bytes], timed: bool) -> Made | str:
        model = load(Path(f"/proc/self/fd/{draft.fileno()}")) if self.place.is_local else None
        total_s = 0.0
        for (source, _, _), (inputs, expected) in zip(self.variants, self.checks, strict=True):
            outputs, latency_s, fault = self._run(model, draft, inputs, timed and self.place.real)
            if fault:
                return f"it fails on inputs that {expected.by} accepts ({fault})"
            if wrong := peer.first_mismatch(source.output_names, outputs, *expected):
                return wrong
            total_s += latency_s or 0
        return Made(model if self.place.real else None, total_s or None)

    def _run(
        self, model: Model | None, draft: IO[bytes], inputs: Mapping[str, Array], timed: bool
    ) -> Performance:
        if model is None:
            draft.seek(0)
            return self.runner.perform(draft.read(), inputs, _TIMING_S if timed else None)
        try:
            return Performance(model.run(None, inputs))
        except UsageError as error:
            return Performance(fault=str(error))
