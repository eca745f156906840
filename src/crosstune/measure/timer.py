"""Checks and times built candidates. This is the timing worker's job."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crosstune.measure.build import phase_symbols
from crosstune.measure.probes import Probes, at
from crosstune.measure.testbed import Testbed
from crosstune.records.types import Candidate, Device, Kernel
from crosstune.runtime.native import Address, Launch, Library, Schedule, allocate, local_size
from crosstune.space.candidates import plan_for
from crosstune.space.sketch import Program
from crosstune.space.steps import Array

_KEPT_TESTBED_BYTES = 500 << 20
_CLEARLY_SLOW = 1.3  # Times the best so far.
_TIMING_S = 0.012
_MOST_RUNS = 40


class Timing(NamedTuple):
    times_s: tuple[float, ...] = ()
    reference_s: float = 0.0
    fault: str | None = None


class Performer(NamedTuple):
    """A call in a rehearsal: its program, and offsets into the activations or None for weights."""

    kernel: Kernel
    candidate: Candidate
    offsets: tuple[int | None, ...]  # The output's, then the inputs'.


class Timer:
    def __init__(self, device: Device, probe_library: bytes) -> None:
        self._device = device
        self._probes = Probes(device, probe_library)
        self._library: Library | None = None
        self._testbeds: dict[str, Testbed] = {}
        self._memory: dict[str, Array] = {}
        self._cold_offset = 0
        self._cold(0)

    def load(self, library: bytes) -> None:
        """Replaces the code that later calls run."""
        self._library = Library(library)

    def _reserve(self, purpose: str, size_bytes: int) -> Array:
        """Memory that is kept, so that no timing pays for page faults."""
        if purpose not in self._memory or len(self._memory[purpose]) < size_bytes:
            self._memory.pop(purpose, None)
            self._memory[purpose] = allocate(-(-size_bytes // 4096) * 4096 + 4096)
            self._memory[purpose].view(np.float32)[:] = 1e-3
        return self._memory[purpose]

    def _cold(self, size_bytes: int) -> Address:
        """Stand-in weights that no cache holds: the next stretch of a ring that is too large."""
        ring_bytes = max(min(3 * self._device.l3_bytes, 400 << 20), 2 * size_bytes)
        ring = self._reserve("weights", ring_bytes)
        if self._cold_offset + size_bytes > len(ring):
            self._cold_offset = 0
        start = self._cold_offset
        self._cold_offset += -(-size_bytes // 64) * 64
        return at(ring, start)

    def _testbed(self, kernel: Kernel) -> Testbed:
        testbed = self._testbeds.pop(kernel.key, None) or Testbed(kernel)
        while sum(t.nbytes for t in self._testbeds.values()) > _KEPT_TESTBED_BYTES:
            del self._testbeds[next(iter(self._testbeds))]
        self._testbeds[kernel.key] = testbed
        return testbed

    def _functions(self, kernel: Kernel, candidate: Candidate, program: Program) -> list[Launch]:
        assert self._library
        symbols = phase_symbols(kernel, candidate, len(program.phases))
        return [
            Launch(self._library.function(symbol), phase.tasks, ())
            for symbol, phase in zip(symbols, program.phases, strict=True)
        ]

    def _schedule(self, launches: Sequence[Launch], local_floats: int) -> Schedule:
        size = local_size(4 * local_floats, self._device.threads)
        return Schedule(self._probes.pool, launches, [0], self._reserve("local", size)[:size])

    def time(self, kernel: Kernel, candidate: Candidate, best_cost: float) -> Timing:
        """Checks the output, then times it with cold weights and freshly written inputs."""
        testbed = self._testbed(kernel)
        program = plan_for(kernel, self._device, candidate).program()
        phases = self._functions(kernel, candidate, program)
        inputs = [
            testbed.packed(number, program.packings[number]) if number in program.packings else x
            for number, x in enumerate(testbed.inputs)
        ]
        outputs = [at(self._reserve("shared", 4 * program.shared_floats)), at(testbed.output)]

        testbed.clear_output()
        launches = [phase._replace(addresses=outputs + list(map(at, inputs))) for phase in phases]
        schedule = self._schedule(launches, program.local_floats)
        run_s = float(schedule.run_timed()[0].sum())
        if fault := testbed.fault():
            return Timing(fault=fault)

        pairs = list(zip(inputs, kernel.inputs, strict=True))
        warm = [self._probes.touch(x) for x, operand in pairs if not operand.constant]

        def measure(runs: int) -> tuple[list[float], list[float]]:
            launches = [self._probes.reference()] * 2  # Covers the workers' waking up.
            for _ in range(runs):
                addresses = outputs + [
                    self._cold(x.nbytes) if operand.constant and x.dtype == np.float32 else at(x)
                    for x, operand in pairs
                ]
                launches += [self._probes.reference(), *warm]
                launches += [phase._replace(addresses=addresses) for phase in phases]
            times_s = self._schedule(launches, program.local_floats).run_timed()[0]
            table = times_s[2:].reshape(runs, -1)
            return table[:, -len(phases) :].sum(axis=1).tolist(), table[:, 0].tolist()

        times_s, references_s = measure(1 if run_s > _TIMING_S else 3)
        if min(times_s) / statistics.median(references_s) < _CLEARLY_SLOW * best_cost:
            more = measure(min(max(int(_TIMING_S / min(times_s)), 4), _MOST_RUNS))
            times_s, references_s = times_s[1:] + more[0], references_s + more[1]
        return Timing(_summary(times_s), statistics.median(references_s))

    def rehearse(
        self, casts: Sequence[Sequence[Performer]], arena_bytes: int, runs: int
    ) -> list[list[float]]:
        """Each call's median time in whole networks that run in alternation.

        The data is made up, but caches hold what they would hold in the real model.
        """
        programs = {
            (p.kernel.key, p.candidate): plan_for(p.kernel, self._device, p.candidate).program()
            for cast in casts
            for p in cast
        }
        local_floats = max(program.local_floats for program in programs.values())
        shared = self._reserve("shared", 4 * max(p.shared_floats for p in programs.values()))
        arena = self._reserve("arena", arena_bytes)

        def weight_bytes(p: Performer) -> list[int]:
            packings = programs[p.kernel.key, p.candidate].packings
            floats = (
                packings[i].floats if i in packings else x.span * 2
                for i, x in enumerate(p.kernel.inputs)
            )
            return [
                0,
                *(
                    -(-n // 16) * 64 * (o is None)
                    for n, o in zip(floats, p.offsets[1:], strict=True)
                ),
            ]

        weights = self._reserve("weights", max(sum(sum(weight_bytes(p)) for p in c) for c in casts))
        schedules, starts = [], []
        for cast in casts:
            launches: list[Launch] = []
            firsts, used = [], 0
            for p in cast:
                addresses = [at(shared)]
                for offset, size in zip(p.offsets, weight_bytes(p), strict=True):
                    addresses.append(at(weights, used) if offset is None else at(arena, offset))
                    used += size
                phases = self._functions(p.kernel, p.candidate, programs[p.kernel.key, p.candidate])
                firsts.append(len(launches))
                launches += [phase._replace(addresses=addresses) for phase in phases]
            schedules.append(self._schedule(launches, local_floats))
            starts.append(firsts)

        times_s: list[list[Array]] = [[] for _ in casts]
        schedules[0].run()
        for _ in range(runs):
            for schedule, firsts, times in zip(schedules, starts, times_s, strict=True):
                times.append(np.add.reduceat(schedule.run_timed()[0], firsts))
        return [np.median(times, axis=0).tolist() for times in times_s]


def _summary(times_s: Sequence[float]) -> tuple[float, ...]:
    """At most five timings, with the same median."""
    if len(times_s) <= 5:
        return tuple(times_s)
    return tuple(np.quantile(times_s, (0, 0.25, 0.5, 0.75, 1)).tolist())
