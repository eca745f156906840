"""Checks and times built candidates. This is the timing worker's job."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crosstune.dtypes import itemsize
from crosstune.kernel.types import Kernel
from crosstune.measure.harness import Harness
from crosstune.measure.network_timer import PlacedCall, is_cold, time_networks
from crosstune.measure.probes import at
from crosstune.measure.testbed import Testbeds
from crosstune.records.types import Candidate, Device
from crosstune.space.candidates import plan_for

_CLEARLY_SLOW = 1.25  # Times the best so far.
_TIMING_S = 0.008
_MOST_RUNS = 25


class Timing(NamedTuple):
    times_s: tuple[float, ...] = ()
    reference_s: float = 0.0
    fault: str | None = None


class Timer:
    def __init__(self, device: Device, probe_library: bytes) -> None:
        self._harness = Harness(device, probe_library)
        self._testbeds = Testbeds()

    def time(self, code: bytes, kernel: Kernel, candidate: Candidate, best_cost: float) -> Timing:
        """Checks the output, then times it with cold weights and freshly written inputs."""
        harness, probes, testbed = self._harness, self._harness.probes, self._testbeds[kernel]
        harness.load(code)
        program = plan_for(kernel, harness.device, candidate).program()
        inputs = [
            testbed.packed(number, program.packings[number]) if number in program.packings else x
            for number, x in enumerate(testbed.inputs)
        ]
        outputs = [at(harness.reserve("shared", 4 * program.shared_floats)), at(testbed.output)]

        testbed.clear_output()
        phases = harness.launches(kernel, candidate, program, [*outputs, *map(at, inputs)])
        first_s = harness.schedule(phases, program.local_floats).run_timed().sum()
        if fault := testbed.fault():
            return Timing(fault=fault)

        cold = [
            is_cold(kernel, number) and (x.dtype == "float32" or itemsize(x.dtype) < 4)
            for number, x in enumerate(kernel.inputs)
        ]
        warm = [probes.touch(x) for x, own in zip(inputs, cold, strict=True) if not own]
        harness.cold(max((x.nbytes for x in inputs), default=0))  # So the ring does not move later.

        def measure(runs: int) -> tuple[list[float], list[float]]:
            launches = [probes.reference()] * 4  # Covers the other threads' waking up.
            for _ in range(runs):
                pairs = zip(inputs, cold, strict=True)
                addresses = outputs + [harness.cold(x.nbytes) if c else at(x) for x, c in pairs]
                launches += [probes.reference(), *warm]
                launches += [phase._replace(addresses=addresses) for phase in phases]
            times_s = harness.schedule(launches, program.local_floats).run_timed()
            table = times_s[4:].reshape(runs, -1)
            return table[:, -len(phases) :].sum(axis=1).tolist(), table[:, 0].tolist()

        times_s, references_s = measure(1 if first_s > _TIMING_S else 3)
        if min(times_s) / statistics.median(references_s) < _CLEARLY_SLOW * best_cost:
            more = measure(min(max(int(_TIMING_S / min(times_s)), 3), _MOST_RUNS))
            times_s, references_s = times_s + more[0], references_s + more[1]
        if len(times_s) > 5:  # Quartiles keep the median and the spread.
            times_s = np.quantile(times_s, (0, 0.25, 0.5, 0.75, 1)).tolist()
        return Timing(tuple(times_s), statistics.median(references_s))

    def time_networks(
        self, code: bytes, lineups: Sequence[Sequence[PlacedCall]], arena_bytes: int, seconds: float
    ) -> list[list[float]]:
        self._testbeds.clear()
        self._harness.load(code)
        return time_networks(self._harness, lineups, arena_bytes, seconds)
