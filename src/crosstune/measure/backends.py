"""What differs between kinds of device when a candidate is built, linked and timed."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.metadata import version
from typing import Protocol

from crosstune.measure import cuda_toolchain, toolchain
from crosstune.measure.build import CpuCompiler, CudaCompiler
from crosstune.measure.gpu_timer import GpuTimer
from crosstune.measure.timer import Timer
from crosstune.measure.worker import Worker
from crosstune.records.types import Device
from crosstune.runtime import modules


class Backend(Protocol):
    compiler: type[CpuCompiler | CudaCompiler]
    most_builders: int

    def check_tools(self) -> None:
        """Refuses at once what could not be built later."""

    def versions(self) -> dict[str, str]:
        """Of the code generator, for the records."""
        ...

    def timer(self, device: Device) -> Worker: ...

    def link(self, objects: Sequence[bytes], whole_model: bool = False) -> bytes: ...


class CpuBackend(Backend):
    compiler, most_builders = CpuCompiler, 8

    def check_tools(self) -> None:
        toolchain.compiler()

    def versions(self) -> dict[str, str]:
        return {"tvm": version("apache-tvm")}

    def timer(self, device: Device) -> Worker:
        return Worker(Timer, device, toolchain.probe_library(device))

    def link(self, objects: Sequence[bytes], whole_model: bool = False) -> bytes:
        return toolchain.link([toolchain.pool_object(), *objects] if whole_model else objects)


class CudaBackend(Backend):
    compiler, most_builders = CudaCompiler, 24

    def check_tools(self) -> None:
        cuda_toolchain.compiler()

    def versions(self) -> dict[str, str]:
        return {"cuda": cuda_toolchain.compiler().version}

    def timer(self, device: Device) -> Worker:
        return Worker(GpuTimer, device)

    def link(self, objects: Sequence[bytes], whole_model: bool = False) -> bytes:
        return modules.pack(objects)


BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "gpu": CudaBackend()}  # By `Device.kind`.
