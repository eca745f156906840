"""Builds the leaders into an artifact, and checks it wherever it can run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from crosstune.check import comparison, reference
from crosstune.compiler.assemble import Variant, write_artifact
from crosstune.destination import Destination
from crosstune.errors import MismatchError
from crosstune.kernel.types import Kernel
from crosstune.measure.agent import Feed, ModelRun, run_once
from crosstune.runtime.model import Model, load
from crosstune.search.task import Task
from crosstune.sites.placement import Placement
from crosstune.sites.runner import LiveRunner
from crosstune.tuning.history import History

# The sketches that round differently enough to carry a sensitive model out of tolerance.
_LESS_EXACT = ("winograd",)
_TIMING_S = 1.0  # On another machine.


class CheckedModel(NamedTuple):
    model: Model | None = None  # If this machine is the device.
    latency_s: float | None = None  # If another one is.


class Check(NamedTuple):
    variant: Variant
    inputs: Feed
    expected: reference.Expected


@dataclass(frozen=True)
class ArtifactBuilder:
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

    def publish(self, tasks: Mapping[Kernel, Task]) -> CheckedModel:
        return self._checked(tasks, publish=True)

    def _checked(self, tasks: Mapping[Kernel, Task], publish: bool) -> CheckedModel:
        try:
            try:
                return self._attempt(tasks, (), publish)
            except MismatchError:
                if not any(task.leader().sketch in _LESS_EXACT for task in tasks.values()):
                    raise
                return self._attempt(tasks, _LESS_EXACT, publish)
        except MismatchError as error:
            raise MismatchError(
                f"{self.checks[0].variant.source.name}: {error}. {self.destination.path} was "
                "not written. Run this model in ONNX Runtime, or export it without the operator "
                "that is at fault."
            ) from None

    def _attempt(
        self, tasks: Mapping[Kernel, Task], barred: Collection[str], publish: bool
    ) -> CheckedModel:
        winners = {kernel: task.leader(barred) for kernel, task in tasks.items()}
        programs = self.place.device, winners, self.runner.objects(winners)
        with self.destination.draft() as draft:
            about = self.checked_against, self.history.data(winners)
            write_artifact(draft, [check.variant for check in self.checks], *programs, *about)
            draft.flush()
            checked = self._check(draft, publish) if self.checked_against else CheckedModel()
            if publish:
                self.destination.publish(draft)
        return checked

    def _check(self, draft: IO[bytes], timed: bool) -> CheckedModel:
        model = load(Path(f"/proc/self/fd/{draft.fileno()}")) if self.place.is_local else None
        runs = self._runs(model, draft, timed and self.place.real)
        total_s = 0.0
        for (variant, _, expected), run in zip(self.checks, runs, strict=True):
            if run.fault:
                raise MismatchError(f"it fails on inputs that {expected.by} accepts ({run.fault})")
            if wrong := comparison.first_mismatch(
                variant.source.output_names, run.outputs, *expected
            ):
                raise MismatchError(wrong)
            total_s += run.latency_s or 0
        return CheckedModel(model if self.place.real else None, total_s or None)

    def _runs(self, model: Model | None, draft: IO[bytes], timed: bool) -> Iterable[ModelRun]:
        feeds = [check.inputs for check in self.checks]
        if model is None:
            draft.seek(0)
            return self.runner.run_model(draft.read(), feeds, _TIMING_S if timed else None)
        return (run_once(model, feed) for feed in feeds)
