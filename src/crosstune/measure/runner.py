"""Measures candidates on this machine: builds a batch in parallel, then times it alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from crosstune import __version__
from crosstune.errors import CrosstuneError
from crosstune.measure.backends import BACKENDS
from crosstune.measure.rehearsal import Performer
from crosstune.measure.timer import Timing
from crosstune.measure.worker import CallFailed, Worker, WorkerDied, WorkerHung, share_out
from crosstune.records.types import Candidate, Device, Features, Kernel, Record, Status
from crosstune.runtime.cpu import usable_cores

_BUILD_LIMIT_S = 60.0
_TIMING_LIMIT_S = 20.0
_SLOWEST_FLOPS = 2e8  # A large kernel's limit grows by its FLOPs at this rate.
_WORTH_KEEPING = 1.5  # Times the best cost: such a candidate's code may be needed again.

Choice = tuple[Kernel, Candidate]


class Trial(NamedTuple):
    features: Features
    best_cost: float  # Its kernel's best so far, against which it may be cut short.


class Failure(NamedTuple):
    status: Status
    detail: str


class Runner(Protocol):
    def measure(self, trials: Sequence[Trial], stop: Callable[[], bool]) -> Iterator[Record]:
        """A record for each trial as soon as it is made, until `stop` says otherwise."""
        ...


class LocalRunner:
    def __init__(self, device: Device) -> None:
        self._device, self._backend = device, BACKENDS[device.kind]
        self._objects: dict[Choice, bytes] = {}
        self._versions = {"crosstune": __version__, **self._backend.versions()}
        builders = min(usable_cores(), self._backend.most_builders)
        self._builders = [Worker(self._backend.compiler, device) for _ in range(builders)]
        self._timer: Worker | None = None

    def __enter__(self) -> LocalRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in (*self._builders, self._timer):
            if worker:
                worker.close()

    def start_timer(self) -> Worker:
        if not self._timer:
            self._timer = self._backend.timer(self._device)
        return self._timer

    def _build(
        self, programs: Sequence[Choice], stop: Callable[[], bool] = lambda: False
    ) -> dict[Choice, Failure]:
        """Leaves object code in `_objects`, and returns the failures."""
        jobs = {program: program for program in programs if program not in self._objects}
        failures: dict[Choice, Failure] = {}
        for program, outcome in share_out(self._builders, _BUILD_LIMIT_S, "build", jobs, stop):
            if isinstance(outcome, Exception):
                failures[program] = Failure(Status.BUILD_ERROR, str(outcome))
            else:
                self._objects[program] = outcome
        return failures

    def objects(self, programs: Mapping[Kernel, Candidate]) -> list[bytes]:
        """The object code of programs that a model cannot do without."""
        return self._required(list(programs.items()))

    def _required(self, programs: Sequence[Choice]) -> list[bytes]:
        if self._build(programs) and (failures := self._build(programs)):  # A worker may be killed.
            (kernel, _), failure = next(iter(failures.items()))
            name = dict(kernel.attrs).get("name", kernel.op)
            raise CrosstuneError(f"A {name} kernel cannot be compiled: {failure.detail}")
        return [self._objects[program] for program in programs]

    def _quiet_timer(self) -> Worker:
        """The timer, once no worker is still starting up beside it."""
        timer = self.start_timer()
        for worker in self._builders:
            worker.wait_until_ready()
        return timer

    def measure(self, trials: Sequence[Trial], stop: Callable[[], bool]) -> Iterator[Record]:
        programs = [(trial.features.kernel, trial.features.candidate) for trial in trials]
        failures = self._build(programs, stop)
        built = [self._objects[program] for program in programs if program in self._objects]
        library = self._backend.link(built) if built else b""
        for trial, program in zip(trials, programs, strict=True):
            if stop():
                return
            outcome = failures.get(program) or self._time(trial, library)
            status, detail = outcome if isinstance(outcome, Failure) else (Status.OK, "")
            timing = outcome if isinstance(outcome, Timing) else Timing()
            record = Record(
                trial.features,
                status,
                timing.times_s,
                timing.reference_s,
                detail,
                self._versions,
            )
            if record.cost > _WORTH_KEEPING * trial.best_cost:
                self._objects.pop(program, None)
            yield record

    def _time(self, trial: Trial, library: bytes) -> Timing | Failure:
        kernel = trial.features.kernel
        limit_s = _TIMING_LIMIT_S + kernel.flops / _SLOWEST_FLOPS
        arguments = library, kernel, trial.features.candidate, trial.best_cost
        try:
            timing: Timing = self._quiet_timer().call(limit_s, "time", *arguments)
        except WorkerHung as error:
            return Failure(Status.TIMEOUT, str(error))
        except (WorkerDied, CallFailed) as error:
            if isinstance(error, CallFailed):  # After a fault, a GPU refuses all else as well.
                self.start_timer().restart()
            return Failure(Status.CRASH, str(error))
        return Failure(Status.WRONG, timing.fault) if timing.fault else timing

    def rehearse(
        self, casts: Sequence[Sequence[Performer]], arena_bytes: int, seconds: float
    ) -> list[list[float]] | None:
        """Each call's time within each whole network; None if the worker fails."""
        programs = list(dict.fromkeys((p.kernel, p.candidate) for cast in casts for p in cast))
        start = time.monotonic()
        library = self._backend.link(self._required(programs))
        seconds -= time.monotonic() - start
        flops = sum(p.kernel.flops for cast in casts for p in cast)
        limit_s = _TIMING_LIMIT_S + 2 * seconds + flops / _SLOWEST_FLOPS
        try:
            arguments = library, casts, arena_bytes, seconds
            times_s: list[list[float]] = self._quiet_timer().call(limit_s, "rehearse", *arguments)
        except (WorkerHung, WorkerDied, CallFailed):
            self.start_timer().restart()
            return None
        return times_s
