"""The positions of each row's k best values, in order. Among equals the earlier one is better.

for thread (row, position):
    count the row's better values, and give up at k
    write the position where that count says

Most threads give up after a few times k values, so only the winners read a whole row.
"""

from __future__ import annotations

import math

from crosstune.arithmetic import ceil_div
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.space.gpu.work import GpuWork
from crosstune.space.gpu.writer import CodeWriter, dot, unravel
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch


class TopK(Sketch):
    name = "gpu_top_k"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        return {"threads": (64, 256)} if kernel.op == "top_k" else None

    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        self.kernel, self.size = kernel, math.prod(kernel.inputs[0].shape)
        self.threads, self.blocks = d["threads"], ceil_div(self.size, d["threads"])

    def plausible(self) -> bool:
        return True

    def primitives(self) -> list[Primitive]:
        return [
            Primitive("bind", (self.blocks,), ("blockIdx.x",)),
            Primitive("bind", (self.threads,), ("threadIdx.x",)),
        ]

    def work(self) -> GpuWork:
        return GpuWork(self.blocks, self.threads, 4 * self.kernel.inputs[0].shape[1], self.size)

    def program(self) -> Program:
        return Program((Phase(self.blocks, self._emit, self.threads),))

    def _emit(self, s: CodeWriter) -> None:
        (x,), output = self.kernel.inputs, self.kernel.output
        (row, position), k = unravel("at", x.shape), output.shape[1]
        beats = ">" if self.kernel.attr("largest") else "<"
        s.add(
            f"const unsigned at = block * {self.threads} + thread;",
            f"if (at >= {self.size}) return;",
            "unsigned rank = 0;",
        )
        (own,) = s.load(0, dot((row, position), x.strides), 1)
        s.add(f"for (unsigned n = 0; n < {x.shape[1]} && rank < {k}; n++) {{")
        (other,) = s.load(0, dot((row, "n"), x.strides), 1)
        s.add(
            f"rank += {other} {beats} {own} || ({other} == {own} && n < {position});",
            "}",
            f"if (rank < {k}) out[{dot((row, 'rank'), output.strides)}] = {position};",
        )
