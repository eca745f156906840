"""Runs an artifact of version 1, whose library has kernels and a pool of threads but no plan."""

from __future__ import annotations

import os
import queue
from collections.abc import Mapping, Sequence
from typing import Any

from ..arrays import Array
from ..errors import UsageError
from . import cpu
from .artifact import ArtifactReader
from .manifest import launches_of
from .native import (
    Address,
    Clock,
    Launch,
    Library,
    Pool,
    Schedule,
    allocate,
    local_size,
)

# Such a pool hangs once one of its threads has had no task for 2^31 steps.
_MOST_STEPS = 1 << 30


class _Context:
    def __init__(self, library: Library, manifest: Mapping[str, Any], threads: int) -> None:
        self.pool, self.steps = Pool(library, threads), 0
        self.arena = allocate(manifest["arena_bytes"])
        self.local = allocate(local_size(manifest["local_bytes"], threads))
        self.schedules: dict[tuple[int, range], Schedule] = {}


class Version1Engine:
    clock: Clock | None = None  # If set, it times each step, and runs must not overlap.

    def __init__(self, artifact: ArtifactReader, threads: int | None, streams: int) -> None:
        self._manifest = manifest = artifact.manifest
        self._library, self._weights = Library(artifact.library()), artifact.weights()
        threads = threads or min(streams * manifest["threads"], cpu.usable_cores())
        self.threads: int = max(threads, streams)
        self._shares = [(self.threads + n) // streams for n in range(streams)]
        phases = [list(launches_of(manifest, variant)) for variant in manifest["variants"]]
        self._errors = [[call.get("index_error") for call, _ in launches] for launches in phases]
        self._launches = [
            [
                Launch(
                    self._library.function(symbol), tasks, [Address(*x) for x in call["addresses"]]
                )
                for call, (symbol, tasks) in launches
            ]
            for launches in phases
        ]
        self._pid, self._idle = os.getpid(), self._contexts()

    def _contexts(self) -> queue.SimpleQueue[_Context]:
        idle: queue.SimpleQueue[_Context] = queue.SimpleQueue()
        for threads in self._shares:
            idle.put(_Context(self._library, self._manifest, threads))
        return idle

    def run(self, variant: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self.run_part(variant, inputs, outputs, range(len(self._launches[variant])))

    def run_part(
        self, variant: int, inputs: Sequence[Array], outputs: Sequence[Array], steps: range
    ) -> list[Array]:
        if self._pid != os.getpid():  # A fork leaves the threads behind, and any calls that ran.
            self._idle, self._pid = self._contexts(), os.getpid()
        context = (idle := self._idle).get()
        try:
            if context.steps > _MOST_STEPS:
                context = _Context(self._library, self._manifest, context.pool.threads)
            context.steps += len(steps)
            addresses = [x.ctypes.data for x in (self._weights, context.arena, *inputs, *outputs)]
            if not (schedule := context.schedules.get((variant, steps))):
                launches = self._launches[variant][steps.start : steps.stop]
                schedule = Schedule(context.pool, launches, addresses, context.local)
                context.schedules[variant, steps] = schedule
            schedule.regions[:] = [*addresses]
            failed = schedule.run(self.clock)
        finally:
            idle.put(context)
        if failed >= 0:
            raise UsageError(self._errors[variant][steps[failed]])
        return [self._weights, context.arena]
