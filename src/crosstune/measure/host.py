"""The device that a target names: this machine's CPU or GPU, or one that is not here."""

from __future__ import annotations

import re
import sys

from crosstune.errors import GpuError, UsageError
from crosstune.records.types import Device
from crosstune.runtime import cpu, cuda

_CUDA = re.compile(r"cuda(?::(sm_\d{2,3}))?")
# For systems that do not tell their cache sizes.
_TYPICAL_CACHES = {1: 32 << 10, 2: 1 << 20, 3: 16 << 20}
# One GPU of each architecture: its multiprocessors, MiB of L2, and KiB that a block shares.
_TYPICAL_GPUS = {
    "sm_75": (40, 4, 64),
    "sm_80": (108, 40, 163),
    "sm_86": (72, 6, 99),
    "sm_87": (16, 4, 163),
    "sm_89": (58, 48, 99),
    "sm_90": (132, 50, 227),
    "sm_100": (148, 126, 227),
    "sm_120": (84, 64, 99),
}


class Absent(UsageError):
    """This machine cannot run the target's code."""


def host_device(target: str | None = None, threads: int | None = None) -> Device:
    """`target` defaults to the widest instructions here, and `threads` to the usable cores."""
    if sys.platform != "linux" or cpu.missing_instructions(next(iter(cpu.INSTRUCTION_SETS))):
        raise UsageError("crosstune needs Linux on an x86-64 CPU with SSE4.2 or later.")
    if target and (match := _CUDA.fullmatch(target)):
        if threads is not None:
            raise UsageError("Threads are a CPU's. Leave them out when the target is cuda.")
        return _gpu(target, match[1])
    runnable = [name for name in cpu.INSTRUCTION_SETS if not cpu.missing_instructions(name)]
    target = target or runnable[-1]
    if target not in cpu.INSTRUCTION_SETS:
        known = ", ".join([*cpu.INSTRUCTION_SETS, "cuda", "cuda:sm_90"])
        raise UsageError(f"Unknown target {target!r}. Use one such as {known}, or leave it out.")
    if target not in runnable:
        missing = ", ".join(cpu.missing_instructions(target))
        raise Absent(
            f"This CPU cannot run {target} code, because it lacks {missing}. Use {runnable[-1]}, "
            "tune on a machine that has them, or build with --trials 0."
        )
    return _cpu(cpu.processor_name(), target, threads, _TYPICAL_CACHES | cpu.cache_bytes())


def absent_device(target: str, threads: int | None = None) -> Device:
    """A typical device of a target that `host_device` has found absent."""
    if not (match := _CUDA.fullmatch(target)):
        return _cpu(f"a typical {target} CPU", target, threads, _TYPICAL_CACHES)
    if match[1] not in _TYPICAL_GPUS:
        raise UsageError(
            "With no such GPU here, the target has to name an architecture that crosstune knows: "
            f"{', '.join(f'cuda:{name}' for name in _TYPICAL_GPUS)}."
        )
    cores, l2_mib, shared_kib = _TYPICAL_GPUS[match[1]]
    return Device(
        f"a typical {match[1]} GPU",
        "gpu",
        match[1],
        registers=65536,
        cores=cores,
        threads=1024,
        l1_bytes=(shared_kib + 1) << 10,
        l2_bytes=l2_mib << 20,
        warp_size=32,
        shared_bytes=shared_kib << 10,
    )


def _gpu(target: str, architecture: str | None) -> Device:
    remedy = "Tune beside such a GPU, or build with --trials 0 and a target such as cuda:sm_90."
    try:
        gpu = cuda.open_gpu()
    except GpuError as error:
        raise Absent(f"The target is {target}, but {error}. {remedy}") from None
    if architecture not in (None, gpu.architecture):
        raise Absent(f"The target is {target}, but this {gpu.name} is {gpu.architecture}. {remedy}")
    return Device(gpu.name, "gpu", gpu.architecture, **gpu.properties)


def _cpu(name: str, target: str, threads: int | None, caches: dict[int, int]) -> Device:
    cores, instructions = cpu.usable_cores(), cpu.INSTRUCTION_SETS[target]
    return Device(
        name=name,
        isa=target,
        vector_bits=instructions.vector_bits,
        registers=instructions.registers,
        cores=cores,
        threads=cores if threads is None else cpu.checked_threads(threads),
        l1_bytes=caches[1],
        l2_bytes=caches[2],
        l3_bytes=caches[3],
    )
