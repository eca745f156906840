"""`doctor`: whether this installation and this machine are fit to tune on."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata

import numpy as np
from packaging.requirements import Requirement

from crosstune.compiler import cuda_toolchain, toolchain
from crosstune.errors import CrosstuneError
from crosstune.measure.host import host_device, this_machine
from crosstune.measure.probes import Probes
from crosstune.records.store import Store
from crosstune.runtime.native import Schedule, allocate, local_size

OK, WARNING, FAULT = "ok", "warning", "fault"

_BURSTS, _RUNS, _PAUSE_S = 40, 100, 0.02
_NOISY = 0.15  # The share by which a slow burst may exceed a fast one.
_CROWDED = 1.35  # All threads' time for one thread's work each, over that of one alone.


@dataclass(frozen=True)
class Finding:
    check: str
    status: str
    detail: str


def _versions() -> tuple[str, str]:
    found, wrong = [], []
    for need in map(Requirement, metadata.requires("crosstune") or ()):
        if need.marker and not need.marker.evaluate({"extra": ""}):
            continue
        try:
            version = metadata.version(need.name)
        except metadata.PackageNotFoundError:
            wrong.append(f"{need} is missing")
            continue
        found.append(f"{need.name} {version}")
        if not need.specifier.contains(version, prereleases=True):
            wrong.append(f"{need} is needed, and {version} is installed")
    return (FAULT, f"{'; '.join(wrong)}. Install it with pip.") if wrong else (OK, ", ".join(found))


def _linker() -> tuple[str, str]:
    device = host_device()
    Probes(device, toolchain.probe_library(device))
    return OK, f"{shlex.join(toolchain.compiler(device.isa))} links {device.isa} code that loads"


def _store() -> tuple[str, str]:
    with Store() as store:
        return OK, f"{store.path} has {store.count():,} records"


def _reference_s(threads: int | None) -> list[float]:
    """The reference kernel's median time in each of several bursts."""
    device = host_device(threads=threads)
    probes = Probes(device, toolchain.probe_library(device))
    local = allocate(local_size(1024, device.threads))
    schedule, times_s = Schedule(probes.pool, [probes.reference()] * _RUNS, [0], local), []
    for _ in range(_BURSTS):
        times_s.append(float(np.median(schedule.run_timed())))
        time.sleep(_PAUSE_S)
    return times_s


def _threads() -> tuple[str, str]:
    usable, allowed = host_device().cores, len(os.sched_getaffinity(0))
    text = f"{usable} of {os.cpu_count()} cores are usable"
    text += ", by a container's quota" if usable < allowed else ""
    slowing = float(np.median(_reference_s(None)) / np.median(_reference_s(1)))
    text += f", and do {usable / slowing:.1f}x the arithmetic of one"
    if slowing < _CROWDED:
        return OK, text
    return WARNING, f"{text}. They share cores or are busy, so try fewer with --threads."


def _noise() -> tuple[str, str]:
    fast_s, slow_s = np.quantile(_reference_s(None), (0.1, 0.9))
    text = f"fixed work varies by {slow_s / fast_s - 1:.1%}"
    if slow_s / fast_s - 1 < _NOISY:
        return OK, text
    return WARNING, f"{text}. Stop other programs, or close candidates will be told apart by luck."


def examine_gpu() -> tuple[str, str]:
    if not (gpu := (machine := this_machine(with_gpu=True)).gpu):
        return OK, f"none: {machine.why_no_gpu}"
    try:
        cuda_toolchain.check_fit(gpu, machine.driver)
    except CrosstuneError as error:
        return WARNING, f"{gpu.name} ({gpu.isa}) cannot be tuned for. {error}"
    versions = f"CUDA {cuda_toolchain.compiler().version} and a driver for {machine.driver}"
    limit = "" if gpu.has_tensor_cores else ", in float32 only"
    return OK, f"{gpu.name} ({gpu.isa}), with {versions}{limit}"


_CHECKS: dict[str, Callable[[], tuple[str, str]]] = {
    "versions": _versions,
    "linker": _linker,
    "store": _store,
    "threads": _threads,
    "noise": _noise,
    "gpu": examine_gpu,
}


def examine() -> Iterator[Finding]:
    for name, check in _CHECKS.items():
        try:
            yield Finding(name, *check())
        except CrosstuneError as error:
            yield Finding(name, FAULT, str(error))
