"""Builds the leaders into an artifact, and checks it wherever it can run."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from crosstune.api import peer
from crosstune.api.assemble import write_artifact
from crosstune.api.destination import Destination
from crosstune.api.history import History
from crosstune.api.placement import Placement
from crosstune.errors import MismatchError, UsageError
from crosstune.frontend.source import Source
from crosstune.graph.network import Network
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


@dataclass(frozen=True)
class Maker:
    source: Source
    network: Network
    place: Placement
    runner: LiveRunner
    destination: Destination
    history: History
    samples: Mapping[str, Array]  # Made up. The artifact keeps some, so these are never the user's.
    inputs: Mapping[str, Array]  # Of the check.
    expected: Sequence[Array]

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
                f"{self.source.name}: {outcome}. {self.destination.path} was not written. Run this "
                "model in ONNX Runtime, or export it without the operator that is at fault."
            )
        return outcome

    def _attempt(
        self, tasks: Mapping[Kernel, Task], barred: Collection[str], publish: bool
    ) -> Made | str:
        """A text says what is wrong with it."""
        winners = {kernel: task.leader(barred) for kernel, task in tasks.items()}
        programs = self.place.device, winners, self.runner.objects(winners)
        checks, made = self.place.machine is not None, Made()
        with self.destination.draft() as draft:
            about = self.samples, checks, self.history.data(winners)
            write_artifact(draft, self.source, self.network, *programs, *about)
            draft.flush()
            if checks:
                model, (outputs, latency_s, fault) = self._run(draft, publish and self.place.real)
                if fault:
                    return f"it fails on inputs that ONNX Runtime accepts ({fault})"
                if wrong := peer.first_mismatch(self.source.output_names, outputs, self.expected):
                    return wrong
                made = Made(model if self.place.real else None, latency_s)
            if publish:
                self.destination.publish(draft)
        return made

    def _run(self, draft: IO[bytes], timed: bool) -> tuple[Model | None, Performance]:
        if not self.place.is_local:
            draft.seek(0)
            seconds = _TIMING_S if timed else None
            return None, self.runner.perform(draft.read(), self.inputs, seconds)
        model = load(Path(f"/proc/self/fd/{draft.fileno()}"))
        try:
            return model, Performance(model.run(None, self.inputs))
        except UsageError as error:
            return model, Performance(fault=str(error))
