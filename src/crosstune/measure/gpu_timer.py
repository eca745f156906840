"""Checks and times built candidates on a GPU. This is the timing worker's job there."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Sequence

import numpy as np

from crosstune.dtypes import itemsize, loaded_as
from crosstune.kernel.types import Kernel, Operand
from crosstune.measure.network_timer import PlacedCall
from crosstune.measure.testbed import MARGIN_BYTES, Testbeds
from crosstune.measure.timer import Timing
from crosstune.records.types import Candidate, Choice, Device
from crosstune.runtime import cuda
from crosstune.runtime.architectures import overlaps_kernels
from crosstune.runtime.cuda import Copy, GpuLaunch, Mark
from crosstune.runtime.modules import Modules
from crosstune.space.candidates import phase_symbols, plan_for

_ALIGNMENT = 256
_BURST_S = 4e-4  # Long enough that the marks around it count for little.
_MOST_CALLS = 48  # In a burst.
_BURSTS = 3
_ROUNDS = 9  # For one finalist.
# Small values of either sign, whether they are read as float32 or as a half type.
_FILLING = np.random.default_rng(0).integers(1 << 32, size=1 << 12) & 0x87FF87FF | 0x20002000


def _padded(operand: Operand) -> int:
    size = operand.span * itemsize(operand.dtype)
    return size + -size % _ALIGNMENT


class GpuTimer:
    def __init__(self, device: Device, probe_library: bytes = b"") -> None:
        """A GPU needs no probes."""
        self._device, self._gpu = device, cuda.open_gpu()
        self._testbeds = Testbeds()
        self._memory: dict[str, tuple[cuda.Handle, int]] = {}
        self._code, self._cold = b"", 0
        self._modules: Modules | None = None
        self._uploaded: Kernel | None = None

    def _reserve(self, purpose: str, size_bytes: int) -> int:
        """The address of memory that is kept. Growing it moves it."""
        if purpose not in self._memory or self._memory[purpose][1] < size_bytes:
            self._memory.pop(purpose, None)
            memory = self._gpu.allocate(size_bytes + 4)
            # Not zeros, on which a GPU draws less power and can run faster.
            filling = np.resize(_FILLING.astype(np.uint32), size_bytes // 4 + 1)
            self._gpu.copy(Copy(filling, memory.address, to_gpu=True))
            self._memory[purpose] = memory, size_bytes
        return self._memory[purpose][0].address

    def _launches(self, code: bytes, kernel: Kernel, candidate: Candidate) -> list[GpuLaunch]:
        """With no addresses yet."""
        if code != self._code or not self._modules:
            self._code, self._modules = code, Modules(self._gpu, code)
        phases = plan_for(kernel, self._device, candidate).program().phases
        symbols = phase_symbols(kernel, candidate, len(phases))
        return [
            GpuLaunch(
                self._modules.function(symbol),
                *(phase.tasks, phase.threads, phase.shared_bytes, ()),
                overlaps_kernels(self._device.isa),
            )
            for symbol, phase in zip(symbols, phases, strict=True)
        ]

    def _common(self, programs: Sequence[tuple[Kernel, Candidate]]) -> list[int]:
        """The addresses of the status word and the scratch memory."""
        floats = max(plan_for(k, self._device, c).program().shared_floats for k, c in programs)
        return [self._reserve("status", 4), self._reserve("scratch", 4 * floats)]

    def time(self, code: bytes, kernel: Kernel, candidate: Candidate, best_cost: float) -> Timing:
        """Checks the output, then times calls back to back, each with cold weights."""
        gpu, testbed = self._gpu, self._testbeds[kernel]
        phases = self._launches(code, kernel, candidate)
        inputs = [self._reserve(f"input {n}", x.nbytes) for n, x in enumerate(testbed.inputs)]
        if self._uploaded != kernel:
            for array, address in zip(testbed.inputs, inputs, strict=True):
                gpu.copy(Copy(array, address, to_gpu=True))
            self._uploaded = kernel
        output = self._reserve("output", testbed.guarded.nbytes)
        first = [*self._common([(kernel, candidate)]), output + MARGIN_BYTES]

        def call(addresses: Sequence[int]) -> list[GpuLaunch]:
            return [phase._replace(addresses=[*first, *addresses]) for phase in phases]

        testbed.clear_output()
        gpu.copy(Copy(testbed.guarded, output, to_gpu=True))
        (once_s,) = gpu.graph([Mark(), *call(inputs), Mark()])()
        gpu.copy(Copy(testbed.guarded, output, to_gpu=False))
        if fault := testbed.fault():
            return Timing(fault=fault)

        # Stand-in weights: each call reads the next stretch of a ring too large for the cache.
        sizes = [
            _padded(x) * (x.constant and loaded_as(x.dtype) == "float32") for x in kernel.inputs
        ]
        sizes = [0] * len(sizes) if kernel.op == "gather" else sizes
        calls = min(max(int(_BURST_S / max(once_s, 1e-7)), 2), _MOST_CALLS)
        ring_bytes = max(4 * self._device.l2_bytes, 2 * sum(sizes))
        ring = self._reserve("weights", ring_bytes)

        def next_call() -> list[GpuLaunch]:
            addresses = []
            for size, warm in zip(sizes, inputs, strict=True):
                start = self._cold if self._cold + size <= ring_bytes else 0
                addresses.append(ring + start if size else warm)
                self._cold = start + size
            return call(addresses)

        steps: list[cuda.Step] = [*next_call(), Mark()]
        for _ in range(_BURSTS):
            steps += [*(launch for _ in range(calls) for launch in next_call()), Mark()]
        return Timing(tuple(burst_s / calls for burst_s in gpu.graph(steps)()))

    def time_networks(
        self, code: bytes, lineups: Sequence[Sequence[PlacedCall]], arena_bytes: int, seconds: float
    ) -> list[list[float]]:
        """For each call, the time of the first lineup with that call's kernel taken from this one.

        Kernels overlap, and a mark between two would part them. So only whole networks are timed.
        """
        deadline, first = time.monotonic() + seconds, lineups[0]
        sizes = [[0, *(_padded(x) * x.constant for x in p.kernel.inputs)] for p in first]
        common = self._common([(p.kernel, p.candidate) for lineup in lineups for p in lineup])
        arena = self._reserve("arena", arena_bytes)
        weights = self._reserve("weights", sum(map(sum, sizes)))
        starts = itertools.accumulate(itertools.chain(*sizes), initial=weights)
        places = [
            common
            + [
                start if at is None else arena + at
                for at, start in zip(p.offsets, starts, strict=False)
            ]
            for p in first
        ]
        phases = functools.cache(functools.partial(self._launches, code))

        def network(changed: Choice) -> cuda.Graph:
            launches = [
                phase._replace(addresses=addresses)
                for p, addresses in zip(first, places, strict=True)
                for phase in phases(*(changed if p.kernel == changed[0] else p[:2]))
            ]
            return self._gpu.graph([Mark(), *launches, Mark()])

        base = network(first[0][:2])
        gains_s = dict.fromkeys((p[:2] for p in first), 0.0)
        for choice in dict.fromkeys(p[:2] for lineup in lineups for p in lineup):
            if choice not in gains_s:
                gains_s[choice] = -math.inf  # If the time is up, it loses.
                if time.monotonic() < deadline:
                    changed = network(choice)
                    gaps_s = [base()[0] - changed()[0] for _ in range(_ROUNDS)]
                    gains_s[choice] = statistics.median(gaps_s)
        (base_s,) = base()
        return [[min(base_s - gains_s[p[:2]], 2 * base_s) for p in lineup] for lineup in lineups]
