"""Elementwise programs without a reduction, and copies.

for thread: for a few vectors, a block's width apart: output = result
"""

from __future__ import annotations

import math
from functools import partial

from crosstune.arithmetic import ceil_div
from crosstune.kernel import steps
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.space.gpu.elementwise import finish
from crosstune.space.gpu.work import GpuWork, up_to
from crosstune.space.gpu.writer import CodeWriter, offset
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch


class Pointwise(Sketch):
    name = "gpu_pointwise"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        if kernel.op != "rows" or any(step.op in steps.REDUCTIONS for step in kernel.epilogue):
            return None
        shape = kernel.output.shape
        return {
            "lanes": (1,) if shape[-1] % 4 else (1, 4),
            "vectors": up_to((1, 2, 4), math.prod(shape) // 1024),
            "threads": up_to((64, 128, 256, 512), math.prod(shape)),
        }

    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        self.kernel, self.size = kernel, math.prod(kernel.output.shape)
        self.lanes, self.vectors, self.threads = d["lanes"], d["vectors"], d["threads"]
        self.blocks = ceil_div(self.size, self.lanes * self.vectors * self.threads)

    def plausible(self) -> bool:
        return True

    def primitives(self) -> list[Primitive]:
        return [
            Primitive("split", (self.size, self.vectors, self.threads, 1, self.lanes), ("column",)),
            Primitive("bind", (self.blocks,), ("blockIdx.x",)),
            Primitive("bind", (self.threads,), ("threadIdx.x",)),
        ]

    def work(self) -> GpuWork:
        operands, ops = len(self.kernel.inputs) + 1, steps.vector_ops(self.kernel.epilogue) + 1
        elements = self.lanes * self.vectors
        return GpuWork(
            blocks=self.blocks,
            threads=self.threads,
            instructions=10 + 6 * operands * self.vectors + 2 * ops * elements,
            useful_instructions=self.size * ops,
            traffic_bytes=4 * operands * elements * self.threads,
            more={"register_tile": elements, "input_load": self.lanes},
        )

    def program(self) -> Program:
        return Program((Phase(self.blocks, self._emit, self.threads),))

    def _emit(self, s: CodeWriter) -> None:
        with s.loop("vector", self.vectors):
            piece = f"(block * {self.vectors} + vector) * {self.threads} + thread"
            s.add(f"const unsigned at = ({piece}) * {self.lanes};")
            with s.when(f"at < {self.size}"):
                finish(s, [""] * self.lanes, partial(offset, "at", self.kernel.output.shape))
