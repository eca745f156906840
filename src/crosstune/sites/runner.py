"""Measures candidates at a site: builds a batch in parallel, then times it alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from crosstune.compiler.backends import BACKENDS
from crosstune.errors import CrosstuneError
from crosstune.kernel.types import Kernel
from crosstune.measure.agent import Feed, ModelRun, TimerSetup, record_of
from crosstune.measure.network_timer import PlacedCall
from crosstune.records.types import Candidate, Choice, Device, Failure, Features, Record
from crosstune.sites.local import LocalSite
from crosstune.sites.site import Site
from crosstune.space import dispatch
from crosstune.version import __version__

_WORTH_KEEPING = 1.5  # Times the best cost: such a candidate's code may be needed again.


class Trial(NamedTuple):
    features: Features
    best_cost: float  # Its kernel's best so far, against which it may be cut short.
    leader: Candidate | None = None  # Which has that cost. On a CPU, the two are timed in turn.
    anchor: Record | None = None  # An earlier leader, against which a lead is timed too.


class Runner(Protocol):
    def measure(self, trials: Sequence[Trial], stop: Callable[[], bool]) -> Iterator[Record]:
        """A record for each trial as soon as it is made, until `stop` says otherwise."""
        ...


def _never() -> bool:
    return False


def _rivals_of(trial: Trial, built: Collection[Choice]) -> tuple[Candidate | float, ...]:
    """The last arguments of `Agent.time`."""
    kernel, leader, anchor = trial.features.kernel, trial.leader, trial.anchor
    if not leader or (kernel, leader) not in built:
        return ()
    if not anchor or anchor.candidate == leader or (kernel, anchor.candidate) not in built:
        return (leader,)
    return leader, anchor.candidate, anchor.cost


class LiveRunner:
    def __init__(self, device: Device, site: Site | None = None) -> None:
        """It closes the site when it is closed itself."""
        self._device, self._backend, self._site = device, BACKENDS[device.kind], site or LocalSite()
        self._objects: dict[Choice, bytes] = {}
        self.versions = {"crosstune": __version__, **self._backend.versions()}
        self._builders = self._site.builders(device)

    def __enter__(self) -> LiveRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._builders.close()
        self._site.close()

    @property
    def setup(self) -> TimerSetup:
        return TimerSetup(self._device, self._backend.probes(self._device))

    def start_timer(self) -> None:
        self._ask("start", self.setup)

    def _ask(self, method: str, *arguments: Any) -> Any:
        (answer,) = self._site.ask(self._device, method, [arguments], _never)
        return answer

    def _build(
        self, programs: Sequence[Choice], stop: Callable[[], bool] = _never
    ) -> dict[Choice, Failure]:
        """Leaves object code in `_objects`, and returns the failures."""
        failures: dict[Choice, Failure] = {}
        new = [program for program in dict.fromkeys(programs) if program not in self._objects]
        for program, outcome in self._builders.build(new, stop):
            if isinstance(outcome, Failure):
                failures[program] = outcome
            else:
                self._objects[program] = outcome
        return failures

    def build_ahead(self, programs: Iterable[Choice]) -> None:
        """Builds each while the next is being chosen. A failure is left for `objects` to report."""
        new = (program for program in programs if program not in self._objects)
        built = self._builders.build(new, _never)
        self._objects |= {x: code for x, code in built if not isinstance(code, Failure)}

    def objects(self, winners: Mapping[Kernel, dispatch.Choice]) -> list[bytes]:
        """The object code of programs that a model cannot do without."""
        return self._required(
            [(k, x) for k, own in winners.items() for x in dispatch.programs_of(own)]
        )

    def _required(self, programs: Sequence[Choice]) -> list[bytes]:
        if self._build(programs) and (failures := self._build(programs)):  # A worker may be killed.
            (kernel, _), failure = next(iter(failures.items()))
            name = dict(kernel.attrs).get("name", kernel.op)
            raise CrosstuneError(f"A {name} kernel cannot be compiled: {failure.detail}")
        return [self._objects[program] for program in programs]

    def library(self, programs: Sequence[Choice]) -> tuple[list[Choice], bytes]:
        """Those that can be built, and their code, for timing elsewhere."""
        failures = self._build(programs)
        built = [program for program in programs if program not in failures]
        return built, self._backend.link(self._device, [self._objects.pop(x) for x in built])

    def measure(self, trials: Sequence[Trial], stop: Callable[[], bool]) -> Iterator[Record]:
        programs = [(trial.features.kernel, trial.features.candidate) for trial in trials]
        rivals = [
            (x.features.kernel, rival)
            for x in trials
            for rival in (x.leader, x.anchor.candidate if x.anchor else None)
            if rival and self._device.kind == "cpu"
        ]
        failures = self._build([*programs, *rivals], stop)
        if stop():
            return
        built = [self._objects[x] for x in dict.fromkeys([*programs, *rivals]) if x not in failures]
        at_hand = set(rivals) - set(failures)
        library, setup = self._backend.link(self._device, built) if built else b"", self.setup
        pairs = list(zip(trials, programs, strict=True))
        jobs = [
            (setup, library, *x, trial.best_cost, *_rivals_of(trial, at_hand))
            for trial, x in pairs
            if x not in failures
        ]
        self._builders.wait_until_ready()
        timings = self._site.ask(self._device, "time", jobs, stop)
        for trial, program in pairs:
            if (outcome := failures.get(program) or next(timings, None)) is None:
                return
            record = record_of(trial.features, outcome, self.versions)
            if record.cost > _WORTH_KEEPING * trial.best_cost:
                self._objects.pop(program, None)
            yield record

    def time_networks(
        self, lineups: Sequence[Sequence[PlacedCall]], arena_bytes: int, seconds: float
    ) -> Sequence[Sequence[float]] | None:
        """Each call's time within each whole network; None if the worker fails."""
        programs = list(
            dict.fromkeys((p.kernel, p.candidate) for lineup in lineups for p in lineup)
        )
        start = time.monotonic()
        library = self._backend.link(self._device, self._required(programs))
        self._builders.wait_until_ready()
        seconds -= time.monotonic() - start
        times_s = self._ask("time_networks", self.setup, library, lineups, arena_bytes, seconds)
        return None if isinstance(times_s, Failure) else times_s

    def run_model(
        self, artifact: bytes, feeds: Sequence[Feed], seconds: float | None
    ) -> Sequence[ModelRun]:
        self._builders.wait_until_ready()
        done: Sequence[ModelRun] = self._ask("run_model", self._device, artifact, feeds, seconds)
        return done

    def race_models(
        self, artifacts: Sequence[bytes], feeds: Sequence[Feed], seconds: float
    ) -> float:
        self._builders.wait_until_ready()
        return float(self._ask("race_models", self._device, artifacts, feeds, seconds))
