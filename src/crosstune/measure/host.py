"""This machine as a device to tune for."""

from __future__ import annotations

import sys

from crosstune.errors import UsageError
from crosstune.records.types import Device
from crosstune.runtime import cpu

# For systems that do not tell their cache sizes.
_TYPICAL_CACHES = {1: 32 << 10, 2: 1 << 20, 3: 16 << 20}


def host_device(target: str | None = None, threads: int | None = None) -> Device:
    """`target` defaults to the widest instructions here, and `threads` to the usable cores."""
    runnable = [name for name in cpu.INSTRUCTION_SETS if not cpu.missing_instructions(name)]
    if sys.platform != "linux" or not runnable:
        raise UsageError("crosstune needs Linux on an x86-64 CPU with SSE4.2 or later.")
    target = target or runnable[-1]
    if target not in cpu.INSTRUCTION_SETS:
        known = ", ".join(cpu.INSTRUCTION_SETS)
        raise UsageError(f"Unknown target {target!r}. Use one of {known}, or leave it out.")
    if target not in runnable:
        missing = ", ".join(cpu.missing_instructions(target))
        raise UsageError(
            f"This CPU cannot run {target} code, because it lacks {missing}. "
            f"Use {runnable[-1]}, or tune on a machine that has them."
        )
    cores = cpu.usable_cores()
    caches = _TYPICAL_CACHES | cpu.cache_bytes()
    instructions = cpu.INSTRUCTION_SETS[target]
    return Device(
        name=cpu.processor_name(),
        isa=target,
        vector_bits=instructions.vector_bits,
        registers=instructions.registers,
        cores=cores,
        threads=cores if threads is None else cpu.checked_threads(threads),
        l1_bytes=caches[1],
        l2_bytes=caches[2],
        l3_bytes=caches[3],
    )
