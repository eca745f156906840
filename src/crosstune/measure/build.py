"""Compiles a candidate to an object file. This is a build worker's job."""

from __future__ import annotations

import hashlib

from crosstune.measure import cuda_toolchain
from crosstune.records.types import Candidate, Device, Kernel
from crosstune.space.candidates import plan_for
from crosstune.space.gpu.source import program_source


def phase_symbols(kernel: Kernel, candidate: Candidate, phases: int) -> list[str]:
    digest = hashlib.sha256(repr((kernel.key, candidate)).encode()).hexdigest()
    return [f"{candidate.sketch}_{digest[:16]}_{phase}" for phase in range(phases)]


class CpuCompiler:
    def __init__(self, device: Device) -> None:
        from crosstune.space.cpu import codegen

        self._device, self._compile = device, codegen.compile_program

    def build(self, kernel: Kernel, candidate: Candidate) -> bytes:
        program = plan_for(kernel, self._device, candidate).program()
        symbols = phase_symbols(kernel, candidate, len(program.phases))
        return self._compile(program, kernel, self._device, symbols)


class CudaCompiler:
    def __init__(self, device: Device) -> None:
        self._device = device

    def source(self, kernel: Kernel, candidate: Candidate) -> str:
        program = plan_for(kernel, self._device, candidate).program()
        return program_source(
            program, kernel, phase_symbols(kernel, candidate, len(program.phases))
        )

    def build(self, kernel: Kernel, candidate: Candidate) -> bytes:
        return cuda_toolchain.compiler().compile(self.source(kernel, candidate), self._device.isa)
