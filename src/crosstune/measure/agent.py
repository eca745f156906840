"""Runs built code on the machine that measures. Every transport drives this one class.

It needs Python and NumPy, and no compiler. The code runs in a worker, so that a crash is an
answer and never looks like a lost machine. No call depends on an earlier one, so any can be
repeated on a new agent.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from crosstune.errors import ArtifactError, CrosstuneError, UsageError
from crosstune.measure.backends import BACKENDS
from crosstune.measure.compare import compare
from crosstune.measure.host import Machine, this_machine
from crosstune.measure.rehearsal import Performer
from crosstune.measure.timer import Timing
from crosstune.measure.worker import CallFailed, Worker, WorkerDied, WorkerHung
from crosstune.records.types import Candidate, Device, Features, Kernel, Record, Status
from crosstune.runtime.model import Model, load
from crosstune.space.steps import Array

Feed = Mapping[str, Array]

_TIMING_LIMIT_S = 20.0
_MODEL_LIMIT_S = 600.0
_SLOWEST_FLOPS = 2e8  # A large kernel's limit grows by its FLOPs at this rate.
_ROUNDS = 11


class Failure(NamedTuple):
    status: Status
    detail: str


class Rig(NamedTuple):
    """What a timer is started with."""

    device: Device
    probes: bytes


class Performance(NamedTuple):
    outputs: Sequence[Array] = ()
    latency_s: float | None = None
    fault: str = ""


def record_of(features: Features, outcome: Timing | Failure, versions: Mapping[str, str]) -> Record:
    if isinstance(outcome, Failure):
        return Record(features, outcome.status, detail=outcome.detail, versions=versions)
    return Record(features, Status.OK, outcome.times_s, outcome.reference_s, "", versions)


class Agent:
    def __init__(self, takes_turns: bool = True) -> None:
        """With `takes_turns`, this user's agents never time on one CPU or GPU at once."""
        self._takes_turns = takes_turns
        self._rig: Rig | None = None
        self._timer: Worker | None = None

    def close(self) -> None:
        if self._timer:
            self._timer.close()
        self._rig = self._timer = None

    def answer(self, method: str, arguments: Sequence[Any]) -> tuple[str, Any]:
        """A call's refusal or its result, for a transport to carry."""
        try:
            return "", getattr(self, method)(*arguments)
        except (CrosstuneError, OSError, MemoryError) as error:
            return str(error) or "It is out of memory.", None

    def describe(self, with_gpu: bool) -> Machine:
        return this_machine(with_gpu)

    def start(self, rig: Rig) -> None:
        """Does not wait for it."""
        self._timer_for(rig)

    def time(
        self, rig: Rig, library: bytes, kernel: Kernel, candidate: Candidate, best_cost: float
    ) -> Timing | Failure:
        limit_s = _TIMING_LIMIT_S + kernel.flops / _SLOWEST_FLOPS
        timing: Timing | Failure = self._call(
            rig, limit_s, "time", library, kernel, candidate, best_cost
        )
        if isinstance(timing, Timing) and timing.fault:
            return Failure(Status.WRONG, timing.fault)
        return timing

    def rehearse(
        self,
        rig: Rig,
        library: bytes,
        casts: Sequence[Sequence[Performer]],
        arena_bytes: int,
        seconds: float,
    ) -> Sequence[Sequence[float]] | Failure:
        """Each call's time within each whole network."""
        flops = sum(p.kernel.flops for cast in casts for p in cast)
        limit_s = _TIMING_LIMIT_S + 2 * seconds + flops / _SLOWEST_FLOPS
        times_s: list[list[float]] | Failure = self._call(
            rig, limit_s, "rehearse", library, casts, arena_bytes, seconds
        )
        return times_s

    def perform(
        self, device: Device, artifact: bytes, feeds: Sequence[Feed], seconds: float | None
    ) -> Sequence[Performance]:
        """Runs a whole model on each feed, and times each for about `seconds` unless None."""
        self.close()  # A board may not have the memory for both.
        with tempfile.TemporaryFile() as file, contextlib.closing(Worker(_Player)) as player:
            file.write(artifact)
            file.flush()
            path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            limit_s = _MODEL_LIMIT_S * len(feeds)
            try:
                with self._turn(device):
                    done: list[Performance] = player.call(limit_s, "play", path, feeds, seconds)
            except (WorkerHung, WorkerDied, CallFailed) as error:
                raise CrosstuneError(
                    f"The model cannot run on {device.name} ({error}). Check that there is free "
                    "memory there."
                ) from None
        return done

    def _timer_for(self, rig: Rig) -> Worker:
        if rig != self._rig or not self._timer:
            self.close()
            self._rig, self._timer = rig, BACKENDS[rig.device.kind].timer(*rig)
        return self._timer

    def _call(self, rig: Rig, limit_s: float, method: str, *arguments: Any) -> Any:
        timer = self._timer_for(rig)
        try:
            with self._turn(rig.device):
                return timer.call(limit_s, method, *arguments)
        except WorkerHung as error:
            return Failure(Status.TIMEOUT, str(error))
        except (WorkerDied, CallFailed) as error:
            if isinstance(error, CallFailed):  # After a fault, a GPU refuses all else as well.
                timer.restart()
            return Failure(Status.CRASH, str(error))

    @contextlib.contextmanager
    def _turn(self, device: Device) -> Iterator[None]:
        if not self._takes_turns:
            yield
            return
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0").replace("/", "-").split(",")
        name = f"crosstune-{os.getuid()}-{f'gpu{gpus[0]}' if device.kind == 'gpu' else 'cpu'}.lock"
        flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW
        descriptor = os.open(Path(tempfile.gettempdir(), name), flags, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


class _Player:
    def play(self, path: str, feeds: Sequence[Feed], seconds: float | None) -> list[Performance]:
        try:
            model = load(path)
        except ArtifactError as error:
            raise ArtifactError(str(error).removeprefix(f"{path}: ")) from None
        return [performance(model, feed, seconds) for feed in feeds]


def performance(model: Model, feed: Feed, seconds: float | None = None) -> Performance:
    run = partial(model.run, None, feed)
    try:
        outputs = run()
    except UsageError as error:
        return Performance(fault=str(error))
    if seconds is None:
        return Performance(outputs)
    return Performance(outputs, compare({"ours": run}, _ROUNDS, seconds).latency_s("ours"))
