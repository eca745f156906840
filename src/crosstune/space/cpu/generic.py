"""Any operator that no other sketch knows, from the loops that TVM defines it by.

Each stage of the definition is a phase, and what passes between stages is shared scratch.

for position of all output axes but the last, in this task's share:
    for last axis: initialise
    for reduced axes: for last axis: update

LLVM vectorises the last axis. A stage that is not one plain loop nest runs as it is written, on
one thread. The kernel's `definition` is a PrimFunc in TVM's JSON. Its `stages` give the rows of
each stage, `widths` their lengths, and `scratch` the offsets in floats of the intermediate buffers,
then their end.
"""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from crosstune.kernel.types import Kernel, operand_bytes
from crosstune.records.types import Device, Primitive
from crosstune.space.cpu.work import Work
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder


class Generic(Sketch):
    name = "generic"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        return {"tasks": (1, 2 * device.threads)} if kernel.op == "generic" else None

    def __init__(self, kernel: Kernel, device: Device, decisions: Decisions) -> None:
        self.kernel = kernel
        self.tasks = [min(decisions["tasks"], rows) for rows in kernel.attr("stages")]

    def plausible(self) -> bool:
        return True

    def primitives(self) -> list[Primitive]:
        return [Primitive("parallel", (tasks,), ("items",)) for tasks in self.tasks]

    def work(self) -> Work:
        cells = math.prod(self.kernel.output.shape)
        return Work(
            vector_ops=max(cells, self.kernel.flops),
            loads=cells,
            stores=cells,
            tasks=max(self.tasks),
            l3_traffic_bytes=operand_bytes(self.kernel, False),
            phases=len(self.tasks),
        )

    def program(self) -> Program:
        phases = (Phase(n, partial(self._emit, stage, n)) for stage, n in enumerate(self.tasks))
        return Program(tuple(phases), shared_floats=self.kernel.attr("scratch")[-1])

    def _emit(self, stage: int, tasks: int, b: Builder) -> None:
        from crosstune.space.cpu.generic_lowering import emit_stage

        emit_stage(b, self.kernel, stage, tasks)
