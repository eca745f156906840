"""Launches of the fixed kernels in `probes.c`, and the machine's peaks as they measure them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from crosstune.arrays import Array
from crosstune.records.types import Device
from crosstune.runtime.native import Address, Launch, Library, Pool, Schedule, allocate, local_size

_CHAINS = 12  # Multiply-adds in one pass of the arithmetic kernel.
_REFERENCE_PASSES = 20_000
_PIECES = 20
REFERENCE_VECTOR_OPS = _CHAINS * _REFERENCE_PASSES  # On each thread.


def at(array: Array, offset: int = 0) -> Address:
    """An address in region 0, which for measuring is all of memory."""
    return Address(0, array.ctypes.data + offset)


class Peaks(NamedTuple):
    flops_per_s: float
    memory_bytes_per_s: float
    l3_bytes_per_s: float
    l2_bytes_per_s: float


class Probes:
    def __init__(self, device: Device, library: bytes) -> None:
        self._device, self._library = device, Library(library)
        self.pool = Pool(self._library, device.threads)
        self._sizes: dict[int, Array] = {}

    def _launch(self, name: str, size: int, data: Address) -> Launch:
        probe = self._sizes.setdefault(size, np.array([size], np.int64))
        function = self._library.function(f"crosstune_{name}")
        return Launch(function, self._device.threads, (data, at(probe), data))

    def reference(self, passes: int = _REFERENCE_PASSES) -> Launch:
        """Fixed arithmetic on every thread, whose time follows the machine's drift."""
        # In pieces, so that a faster core takes over some of a slower one's, as in a kernel.
        launch = self._launch("arithmetic", passes // _PIECES, Address(0, 0))
        return launch._replace(tasks=launch.tasks * _PIECES)

    def touch(self, array: Array) -> Launch:
        return self._launch("touch", array.nbytes // self._device.threads, at(array))

    def read(self, array: Array) -> Launch:
        return self._launch("read", array.nbytes // self._device.threads, at(array))

    def peaks(self) -> Peaks:
        device = self._device
        local = allocate(local_size(1024, device.threads))

        def best_s(launch: Launch, runs: int) -> float:
            return float(Schedule(self.pool, [launch] * runs, [0], local).run_timed().min())

        def bandwidth(size_bytes: int, runs: int) -> float:
            data = allocate(size_bytes)
            data[:] = 0
            return size_bytes / best_s(self.read(data), runs)

        passes = 10 * _REFERENCE_PASSES
        flops = passes * 2 * _CHAINS * device.lanes * device.threads
        return Peaks(
            flops / best_s(self.reference(passes), 200),
            bandwidth(min(8 * device.l3_bytes, 1 << 30), 5),
            bandwidth(3 * device.l2_bytes * device.threads, 100),
            bandwidth(device.l2_bytes // 2 * device.threads, 200),
        )
