"""Table look-ups, such as embeddings.

for (outer, index) in this task's share:
    count a negative index from the end
    if it lies outside the table: set the status word, and take the nearest row
    copy the row
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.space.cpu.shares import largest_share
from crosstune.space.cpu.tile import Columns
from crosstune.space.cpu.work import Work
from crosstune.space.scaling import Scaling
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder


class Gather(Sketch):
    name = "gather"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        return {"tasks": tuple(sorted({1, device.threads}))} if kernel.op == "gather" else None

    def __init__(self, kernel: Kernel, device: Device, decisions: Decisions) -> None:
        self.kernel, self.tasks = kernel, decisions["tasks"]
        self.items = kernel.output.shape[0] * kernel.output.shape[1]
        self.vectors = Columns(1, kernel.output.shape[2], 1, device.lanes)

    def plausible(self) -> bool:
        return self.tasks <= self.items

    def primitives(self) -> list[Primitive]:
        return [
            Primitive("parallel", (self.tasks,), ("items",)),
            Primitive("vectorize", (self.vectors.lanes,), ("column",)),
        ]

    def work(self) -> Work:
        cells = self.items * self.vectors.panels
        return Work(
            vector_ops=cells,
            loads=cells,
            stores=cells,
            tasks=self.tasks,
            loops=self.items,
            largest_task=largest_share(self.items, self.tasks),
            weight_bytes=4 * self.items * self.vectors.count,
        )

    def scaling(self) -> Scaling:
        return Scaling(self.items * self.vectors.panels, {"tasks": self.items})

    def program(self) -> Program:
        return Program((Phase(self.tasks, self._emit),))

    def _emit(self, b: Builder) -> None:
        (table, indices), output = self.kernel.inputs, self.kernel.output
        with b.loop(*b.share(b.task, self.tasks, self.items)) as item:
            outer, number = b.unravel(item, output.shape[:2])
            index = b.load_index(b.inputs[1] + number * indices.strides[0])
            index = b.select(index < 0, index + table.shape[1], index)
            inside = b.max(b.min(index, table.shape[1] - 1), 0)
            with b.when(inside != index):
                b.store(b.status, b.constant(1, "int32"), 1)
            with b.loop(0, self.vectors.panels) as vector:
                for _, start, (count,) in self.vectors.variants(b, vector, singly=True):
                    source = b.inputs[0].at((outer, inside, start), table.strides)
                    to = b.output.at((outer, number, start), output.strides)
                    b.store(to, b.load(source, count, table.strides[2]), count, output.strides[2])
