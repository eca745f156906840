"""What the timing worker runs programs with: the thread pool, loaded code and kept memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from crosstune.arithmetic import round_up
from crosstune.arrays import Array
from crosstune.kernel.types import Kernel
from crosstune.measure.probes import Probes, at
from crosstune.records.types import Candidate, Device
from crosstune.runtime.native import Address, Launch, Library, Schedule, allocate, local_size
from crosstune.space.candidates import phase_symbols
from crosstune.space.sketch import Program

_LARGEST_RING_BYTES = 400 << 20


class Harness:
    def __init__(self, device: Device, probe_library: bytes) -> None:
        self.device, self.probes = device, Probes(device, probe_library)
        self._code, self._library = probe_library, Library(probe_library)
        self._memory: dict[str, Array] = {}
        self._cold_offset = 0
        self.cold(0)

    def load(self, code: bytes) -> None:
        if code != self._code:
            self._code, self._library = code, Library(code)

    def reserve(self, purpose: str, size_bytes: int) -> Array:
        """Memory that is kept, so that no timing pays for page faults. Growing it moves it."""
        if purpose not in self._memory or len(self._memory[purpose]) < size_bytes:
            self._memory.pop(purpose, None)
            self._memory[purpose] = allocate(round_up(size_bytes, 4096) + 4096)
            self._memory[purpose].view(np.float32)[:] = 1e-3
        return self._memory[purpose]

    def cold(self, size_bytes: int) -> Address:
        """Stand-in weights that no cache holds: the next stretch of a ring too large for any."""
        ring_bytes = max(min(3 * self.device.l3_bytes, _LARGEST_RING_BYTES), 2 * size_bytes)
        ring = self.reserve("weights", ring_bytes)
        start = self._cold_offset if self._cold_offset + size_bytes <= len(ring) else 0
        self._cold_offset = start + round_up(size_bytes, 64)
        return at(ring, start)

    def launches(
        self, kernel: Kernel, candidate: Candidate, program: Program, addresses: Sequence[Address]
    ) -> list[Launch]:
        symbols = phase_symbols(kernel, candidate, len(program.phases))
        return [
            Launch(self._library.function(symbol), phase.tasks, addresses)
            for symbol, phase in zip(symbols, program.phases, strict=True)
        ]

    def schedule(self, launches: Sequence[Launch], local_floats: int) -> Schedule:
        size = local_size(4 * local_floats, self.device.threads)
        return Schedule(self.probes.pool, launches, [0], self.reserve("local", size)[:size])
