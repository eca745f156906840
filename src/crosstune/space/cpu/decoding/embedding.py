"""Looks tokens up in packed weights, which a tied output layer reads too.

for token in this task's share:
    if it lies outside the table: set the status word, and take the nearest row
    for weight of its column: unpack it
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from crosstune.kernel.blocks import Format
from crosstune.kernel.dots import FLOAT
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.space.cpu.decoding.weights import PackedBlock
from crosstune.space.cpu.shares import largest_share
from crosstune.space.cpu.work import Work
from crosstune.space.scaling import Scaling
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder


class Embedding(Sketch):
    name = "embedding"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        applies = kernel.op == "embedding" and kernel.attr("lanes") == device.lanes
        return {"tasks": tuple(sorted({1, device.threads}))} if applies else None

    def __init__(self, kernel: Kernel, device: Device, decisions: Decisions) -> None:
        self.kernel, self.tasks, self.form = kernel, decisions["tasks"], Format.of(kernel)
        self.tokens, self.depth = kernel.output.shape

    def plausible(self) -> bool:
        return self.tasks <= self.tokens

    def primitives(self) -> list[Primitive]:
        return [Primitive("parallel", (self.tasks,), ("items",))]

    def work(self) -> Work:
        cells = self.tokens * self.depth
        return Work(
            vector_ops=4 * cells,
            loads=cells,
            stores=cells,
            tasks=self.tasks,
            loops=cells / self.form.block,
            largest_task=largest_share(self.tokens, self.tasks),
            weight_bytes=self.tokens * self.kernel.inputs[0].strides[0],
        )

    def scaling(self) -> Scaling:
        return Scaling(self.tokens, {"tasks": self.tokens})

    def program(self) -> Program:
        return Program((Phase(self.tasks, self._emit),))

    def _emit(self, b: Builder) -> None:
        (table, tokens), output, form = self.kernel.inputs, self.kernel.output, self.form
        floats, members = form._replace(dot=FLOAT), 32 // form.bits
        with b.loop(*b.share(b.task, self.tasks, self.tokens)) as number:
            token = b.load_index(b.inputs[1] + number * tokens.strides[0])
            inside = b.max(b.min(token, self.kernel.attr("tokens") - 1), 0)
            with b.when(inside != token):
                b.store(b.status, b.constant(1, "int32"), 1)
            vector, lane = b.divmod(inside, form.lanes)
            with b.loop(0, table.shape[1]) as block:
                at = b.packed(0) + (vector * table.shape[1] + block) * form.block_words
                weights = PackedBlock(b, floats, at, lane)
                with b.loop(0, form.block // members) as word:
                    to = b.output.at((number, block * form.block + word * members), output.strides)
                    for member, shift in form.shifts():
                        value = weights.step(word, shift // form.bits)
                        b.store(to + member * output.strides[1], value, 1)
