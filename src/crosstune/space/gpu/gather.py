"""Table look-ups, such as embeddings.

for thread (outer, index, vector of the row):
    count a negative index from the end
    if it lies outside the table: set the status word, and take the nearest row
    copy the vector
"""

from __future__ import annotations

import math

from crosstune.arithmetic import ceil_div
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.space.gpu.work import GpuWork
from crosstune.space.gpu.writer import CodeWriter, dot, unravel
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch


class Gather(Sketch):
    name = "gpu_gather"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        if kernel.op != "gather":
            return None
        return {"lanes": (1,) if kernel.output.shape[2] % 4 else (1, 4), "threads": (64, 256)}

    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        self.kernel, self.size = kernel, math.prod(kernel.output.shape)
        self.lanes, self.threads = d["lanes"], d["threads"]
        self.blocks = ceil_div(self.size, self.lanes * self.threads)

    def plausible(self) -> bool:
        return True

    def primitives(self) -> list[Primitive]:
        return [
            Primitive("vectorize", (self.lanes,), ("column",)),
            Primitive("bind", (self.blocks,), ("blockIdx.x",)),
            Primitive("bind", (self.threads,), ("threadIdx.x",)),
        ]

    def work(self) -> GpuWork:
        traffic = 8 * self.lanes * self.threads
        return GpuWork(self.blocks, self.threads, 40, self.size, waits=2, traffic_bytes=traffic)

    def program(self) -> Program:
        return Program((Phase(self.blocks, self._emit, self.threads),))

    def _emit(self, s: CodeWriter) -> None:
        (table, indices), output = self.kernel.inputs, self.kernel.output
        outer, number, column = unravel("at", output.shape)
        s.add(
            f"const unsigned at = (block * {self.threads} + thread) * {self.lanes};",
            f"if (at >= {self.size}) return;",
            f"long index = in1[{dot([number], indices.strides)}];",
            f"if (index < 0) index += {table.shape[1]};",
            f"const unsigned inside = min(max(index, 0l), {table.shape[1] - 1}l);",
            "if (inside != index) *status = 1;",
        )
        values = s.load(0, dot((outer, "inside", column), table.strides), self.lanes)
        s.store(dot((outer, number, column), output.strides), values)
