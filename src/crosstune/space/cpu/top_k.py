"""The positions of each row's k best values, in order. Among equals the earlier one is better.

for row in this task's share:
    make a heap of the first k positions, with the worst at its root
    for vector of the rest that has a value better than the root's:
        for such a value: put it in the root's place, and let it sink
    sort the heap

The heap is the output's row. Most vectors are passed over after one comparison.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from crosstune.arithmetic import ceil_div
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.space.cpu.shares import largest_share
from crosstune.space.cpu.work import Work
from crosstune.space.scaling import Scaling
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr


class TopK(Sketch):
    name = "top_k"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        return {"tasks": tuple(sorted({1, device.threads}))} if kernel.op == "top_k" else None

    def __init__(self, kernel: Kernel, device: Device, decisions: Decisions) -> None:
        self.kernel, self.tasks, self.lanes = kernel, decisions["tasks"], device.lanes
        (self.rows, self.extent), self.k = kernel.inputs[0].shape, kernel.output.shape[1]

    def plausible(self) -> bool:
        return self.tasks <= self.rows

    def primitives(self) -> list[Primitive]:
        return [
            Primitive("parallel", (self.tasks,), ("items",)),
            Primitive("vectorize", (self.lanes,), ("column",)),
        ]

    def work(self) -> Work:
        sunk = self.k * (2 + math.log(self.extent / self.k))  # If the values are in no order.
        steps = self.rows * (ceil_div(self.extent, self.lanes) + 8 * sunk * self.k.bit_length())
        return Work(
            vector_ops=steps,
            loads=steps,
            stores=self.rows * sunk,
            tasks=self.tasks,
            loops=self.rows * sunk,
            largest_task=largest_share(self.rows, self.tasks),
        )

    def scaling(self) -> Scaling:
        return Scaling(self.rows * (self.extent + 64 * self.k), {"tasks": self.rows})

    def program(self) -> Program:
        return Program((Phase(self.tasks, self._emit),))

    def _emit(self, b: Builder) -> None:
        k, stride = self.k, self.kernel.inputs[0].strides[1]
        with b.loop(*b.share(b.task, self.tasks, self.rows)) as row:
            heap = _Heap(b, self.kernel, row)

            def offer(first: Expr, stop: Expr) -> None:
                with b.loop(first, stop) as at, b.when(heap.beats(heap.key(at), heap.worst())):
                    heap.sink(0, at, k)

            with b.loop(0, k) as done:
                heap.sink(k - 1 - done, k - 1 - done, k)
            vectors = (self.extent - k) // b.lanes
            with b.loop(0, vectors) as vector:
                first = b.let(k + vector * b.lanes)
                values = b.load(heap.values + first * stride, b.lanes, stride)
                bar = b.load(heap.values + heap[0] * stride, 1)
                with b.when(b.any(heap.beats(values, bar))):
                    offer(first, first + b.lanes)
            offer(k + vectors * b.lanes, self.extent)
            with b.loop(1, k) as done:
                last = heap[k - done]
                heap[k - done] = heap[0]
                heap.sink(0, last, k - done)


class _Heap:
    """Of the positions in one row."""

    def __init__(self, b: Builder, kernel: Kernel, row: Expr) -> None:
        self._b, self._kernel = b, kernel
        self.values = b.inputs[0] + row * kernel.inputs[0].strides[0]
        self._slots = b.output + row * kernel.output.strides[0]

    def __getitem__(self, slot: Expr) -> Expr:
        return self._b.load_index(self._slots + slot * self._kernel.output.strides[1])

    def __setitem__(self, slot: Expr, position: Expr) -> None:
        self._b.store_index(self._slots + slot * self._kernel.output.strides[1], position)

    def key(self, position: Expr) -> Expr:
        at = self.values + position * self._kernel.inputs[0].strides[1]
        return self._b.shuffle([self._b.load(at, 1)], [0])

    def worst(self) -> Expr:
        return self.key(self[0])

    def beats(self, a: Expr, b: Expr) -> Expr:
        return self._b.compare("less", *((b, a) if self._kernel.attr("largest") else (a, b)))

    def _is_worse(self, position: Expr, other: Expr) -> Expr:
        b, own, theirs = self._b, self.key(position), self.key(other)
        return b.select(b.compare("equal", own, theirs), other < position, self.beats(theirs, own))

    def sink(self, start: Expr, position: Expr, count: Expr) -> None:
        """Puts `position` into the vacant slot `start`, or as far below it as it belongs."""
        b, position = self._b, self._b.index(position)
        hole, child = b.register(start), b.register(2 * start + 1)
        levels = self._kernel.output.shape[1].bit_length() - 1
        with b.loop(0, levels), b.when(child.value < b.index(count)):
            left = b.let(child.value)
            right = b.min(left + 1, count - 1)
            first, second = self[left], self[right]
            goes_right = b.let(self._is_worse(second, first))
            worse = b.select(goes_right, second, first)
            for rises in b.branches(self._is_worse(worse, position)):
                if rises:
                    self[hole.value] = worse
                    hole.set(b.select(goes_right, right, left))
                child.set(2 * hole.value + 1 if rises else b.index(count))
        self[hole.value] = position
