"""Attention over many keys, a block of them at a time, with an online softmax.

for (head, group of panels of queries) in this task's share:
    transpose the queries into scratch
    for block of keys:
        stage its values
        for panel of queries:
            for tile of keys: s[key][query] = prologue(k @ q^T), raising each query's maximum
            for key: s = exp(s - maximum), prefetching the next block
            for tile of v's columns: sums[column][query] = sums * exp(old - maximum) + v^T @ s
    for query: epilogue(sums / total)

`attention` keeps a score for every key, and reads all of k and v anew for each panel. Here a block
stays in cache for a whole group of panels. Queries are in the lanes of both products.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from crosstune.arithmetic import ceil_div
from crosstune.dtypes import itemsize
from crosstune.kernel import steps
from crosstune.kernel.attention import is_plain_attention
from crosstune.kernel.types import Kernel, operand_bytes
from crosstune.records.types import Device, Primitive
from crosstune.sizes import largest
from crosstune.space.cpu import transcendental
from crosstune.space.cpu.elementwise import Epilogue
from crosstune.space.cpu.long_sums import LONGEST_PLAIN_SUM
from crosstune.space.cpu.microkernel import microkernel_of
from crosstune.space.cpu.packing import stage_panel
from crosstune.space.cpu.scores import score_keys, weigh_keys
from crosstune.space.cpu.shares import largest_share, task_counts
from crosstune.space.cpu.tile import (
    Columns,
    Tile,
    row_choices,
    tile_choices,
    tile_is_plausible,
    tile_primitives,
)
from crosstune.space.cpu.work import Work, overflow
from crosstune.space.scaling import Scaling
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr, Pointer

_FEWEST_KEYS = 256
_GROUPED_QUERIES = 768  # That are enough to hide the reading of k and v from memory.
_LOWEST = float(np.finfo(np.float32).min)  # Less -inf, which a mask may give, it is no NaN.


class OnlineAttention(Sketch):
    name = "online_attention"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        if not is_plain_attention(kernel) or kernel.inputs[1].shape[-2] < _FEWEST_KEYS:
            return None
        *heads, queries, width = kernel.output.shape
        return {
            **tile_choices(kernel.inputs[1].shape[-2], queries, device),
            "value_rows": row_choices(width),
            "block": (32, 48, 64, 96, 128, 192, 256),
            "group": (1, 2, 4, 8, 16, 32),
            "prefetch_keys": (0, 1),
            "tasks": task_counts(math.prod(heads) * ceil_div(queries, device.lanes), device),
        }

    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        self.kernel, self.device = kernel, device
        *self.heads, queries, width = kernel.output.shape
        self.micro, (self.keys, self.elements) = microkernel_of(kernel), kernel.inputs[1].shape[-2:]
        self.depth, self.block, self.group = self.micro.words(self.elements), d["block"], d["group"]
        # Each block adds one term to a query's float32 totals, so very many keys get larger ones.
        self.block *= ceil_div(largest(self.keys), self.block * LONGEST_PLAIN_SUM)
        self.rows, self.value_rows, self.unroll = d["rows"], d["value_rows"], d["unroll"]
        self.tasks, self.prefetches = d["tasks"], d["prefetch_keys"]
        self.queries = Columns(1, queries, d["vectors"], device.lanes)
        self.values = Columns(1, width, 1, device.lanes)
        self.groups = ceil_div(self.queries.panels, self.group)
        self.items = math.prod(self.heads) * self.groups
        # Scratch has a state for each panel: its transposed queries, maxima, totals and sums.
        lanes, self.value_floats = self.queries.width, self.values.panels * device.lanes
        self.peaks, self.totals, self.sums = (lanes * (self.depth + n) for n in range(3))
        self.state = self.sums + width * lanes
        # A short last block's first tile reaches back before it.
        self.scores = self.group * self.state + self.rows * lanes
        self.fading = self.scores + self.block * lanes
        self.staged = self.fading + lanes
        self.scratch = self.staged + self.micro.words(self.block) * self.value_floats

    def plausible(self) -> bool:
        queries, device = self.queries, self.device
        return (
            tile_is_plausible(self.rows, queries.vectors, self.keys, queries.count, device)
            and tile_is_plausible(
                self.value_rows, queries.vectors, self.values.count, queries.count, device
            )
            and self.group < 2 * queries.panels
            and self.tasks <= self.items
            and self._hides_its_reads()
        )

    def _hides_its_reads(self) -> bool:
        """Each group reads all of k and v. Beyond L2, every row of theirs is a stall."""
        head_bytes = 4 * self.keys * (self.depth + self.values.count / self.micro.dot.depth)
        if head_bytes <= self.device.l2_bytes / 2:
            return True
        share = math.prod(self.heads) * self.queries.count / (2 * self.device.threads)
        return 2 * self.group * self.queries.width > min(
            _GROUPED_QUERIES, self.queries.count, share
        )

    def primitives(self) -> list[Primitive]:
        queries, lanes = self.queries, self.device.lanes
        return [
            Primitive("split", (queries.count, self.group, queries.width), ("column",)),
            Primitive("rfactor", (self.keys, self.block), ("k",)),
            Primitive("parallel", (self.tasks,), ("items",)),
            Primitive("prefetch", (self.prefetches,), ("input",)),
            *tile_primitives(self.rows, queries.vectors, self.unroll, self.depth, lanes),
            *tile_primitives(self.value_rows, queries.vectors, self.unroll, self.block, lanes),
        ]

    def work(self) -> Work:
        queries, device, width = self.queries, self.device, self.values.count
        heads, (whole, rest) = math.prod(self.heads), divmod(self.keys, self.block)
        blocks, words = ceil_div(self.keys, self.block), self.micro.words(self.keys)
        key_tiles = whole * ceil_div(self.block, self.rows) + ceil_div(rest, self.rows)
        value_tiles, panels = ceil_div(width, self.value_rows), heads * queries.panels
        scores = heads * queries.total_vectors * key_tiles * self.rows
        sums = heads * queries.total_vectors * width
        staged = self.items * words * self.values.panels
        block_bytes = 4 * self.block * (self.depth + width / self.micro.dot.depth)
        l1 = 4 * queries.width * (self.block + max(self.depth, width))
        l2 = 4 * self.scratch + block_bytes
        head_bytes = blocks * block_bytes
        smaller_tile = min(self.rows, self.value_rows) * queries.vectors
        return Work(
            vector_ops=scores * (self.depth + 18 + steps.vector_ops(self.kernel.prologue))
            + sums * (words + blocks + 20)
            + 2 * staged,
            loads=panels * key_tiles * self.depth * (self.rows + queries.vectors)
            + panels * value_tiles * words * (self.value_rows + queries.vectors),
            stores=2 * scores + sums * blocks + staged,
            tasks=self.tasks,
            registers=self.micro.registers(
                max(self.rows, self.value_rows), queries.vectors, device
            ),
            chains=smaller_tile,
            loops=panels * (key_tiles + blocks * (value_tiles + 4)),
            body_ops=smaller_tile * self.unroll,
            vector_fill=queries.fill * width / (value_tiles * self.value_rows),
            largest_task=largest_share(self.items, self.tasks)
            * (self.groups * self.group / queries.panels),
            l1_footprint_bytes=l1,
            l2_footprint_bytes=l2,
            l2_traffic_bytes=panels * blocks * (block_bytes + 8 * self.state)
            + 4 * panels * value_tiles * words * queries.width * overflow(l1, device.l1_bytes),
            l3_traffic_bytes=operand_bytes(self.kernel, False)
            + self.items * head_bytes * overflow(l2 + head_bytes, device.l2_bytes),
            prefetched=bool(self.prefetches),
            dot=self.micro.dot,
            dot_ops=scores * self.depth + sums * words,
        )

    def scaling(self) -> Scaling:
        work = self.queries.total_vectors * self.keys * (self.elements + 18 + self.values.count)
        work *= 4 * self.queries.lanes  # In the units of `attention`.
        return Scaling(math.prod(self.heads) * work, {"tasks": self.items}, {"rows": self.keys})

    def program(self) -> Program:
        return Program((Phase(self.tasks, self._emit),), local_floats=self.scratch)

    def _panels(self, b: Builder, group: Expr) -> Iterator[tuple[Pointer, Expr, Sequence[int]]]:
        """Inside a loop over them: each one's state, first query and vectors."""
        first = b.let(group * self.group)
        with b.loop(first, b.min(first + self.group, self.queries.panels)) as panel:
            state = b.local + (panel - first) * self.state
            for _, start, widths in self.queries.variants(b, panel):
                yield state, start, widths

    def _emit(self, b: Builder) -> None:
        with b.loop(*b.share(b.task, self.tasks, self.items)) as item:
            *head, group = b.unravel(item, (*self.heads, self.groups))
            for state, start, widths in self._panels(b, group):
                self._begin(b, head, state, start, widths)
            whole, rest = divmod(self.keys, self.block)
            if largest(whole):
                with b.loop(0, whole) as block:
                    self._emit_block(b, head, group, b.let(block * self.block), self.block)
            if largest(rest):
                with b.when(rest > 0 if isinstance(rest, int) else b.index(rest) > 0):
                    self._emit_block(b, head, group, whole * self.block, rest)
            for state, start, widths in self._panels(b, group):
                self._finish(b, head, state, start, sum(widths))

    def _begin(
        self, b: Builder, head: list[Expr], state: Pointer, start: Expr, widths: Sequence[int]
    ) -> None:
        strides, width = self.kernel.inputs[0].strides, self.queries.width
        q = b.inputs[0].at((*head, start, 0), strides)
        stage_panel(b, state, width, q, strides[:-3:-1], self.elements, widths, self.micro.dot)
        with b.loop(0, self.queries.vectors) as v:
            b.store(state + self.peaks + v * b.lanes, b.constant(_LOWEST))
        with b.loop(0, (self.state - self.totals) // b.lanes) as v:
            b.store(state + self.totals + v * b.lanes, b.constant(0.0))

    def _emit_block(
        self, b: Builder, head: list[Expr], group: Expr, first: Expr, keys: int
    ) -> None:
        kernel, width, strides = self.kernel, self.queries.width, self.kernel.inputs[2].strides
        scores, staged, fading = (b.local + at for at in (self.scores, self.staged, self.fading))
        with b.loop(0, self.values.panels) as vector:
            for _, column, lanes in self.values.variants(b, vector):
                v, to = b.inputs[2].at((*head, first, column), strides), staged + column
                stage_panel(b, to, self.value_floats, v, strides[-2:], keys, lanes, self.micro.dot)

        def prefetch(key: Expr) -> None:
            for operand, pointer in zip(kernel.inputs[1:3], b.inputs[1:3], strict=True):
                row = pointer.at((*head, first + self.block + key, 0), operand.strides)
                length = operand.shape[-1] * (operand.strides[-1] == 1) * self.prefetches
                for line in range(0, length, 64 // itemsize(operand.dtype)):
                    b.prefetch(row + line, level=2)

        for state, start, widths in self._panels(b, group):
            places = range(0, len(widths) * b.lanes, b.lanes)
            peaks = [b.register(b.load(state + (self.peaks + at))) for at in places]
            with b.loop(0, ceil_div(keys, self.rows)) as tile:
                key = b.max(first + b.min(tile * self.rows, keys - self.rows), 0)
                to = scores + (key - first) * width
                acc = Tile(b, self.rows, widths, self.micro)
                score_keys(
                    b, kernel, acc, (*head, start, key), self.unroll, state, to, width, peaks
                )
            totals = []
            for at, peak in zip(places, peaks, strict=True):
                old = b.load(state + (self.peaks + at))
                factor = transcendental.exp(b, b.let(old - peak.value))
                b.store(state + (self.peaks + at), peak.value)
                b.store(fading + at, factor)
                totals.append(b.register(b.load(state + (self.totals + at)) * factor))
            if largest(self.keys) <= LONGEST_PLAIN_SUM:
                weigh_keys(b, self.micro.dot, scores, width, keys, peaks, totals, prefetch)
            else:
                in_block = [b.register(b.constant(0.0)) for _ in totals]
                weigh_keys(b, self.micro.dot, scores, width, keys, peaks, in_block, prefetch)
                for total, more in zip(totals, in_block, strict=True):
                    total.set(total.value + more.value)
            for at, total in zip(places, totals, strict=True):
                b.store(state + (self.totals + at), total.value)
            self._add_values(b, state + self.sums, widths, self.micro.words(keys))

    def _add_values(self, b: Builder, sums: Pointer, widths: Sequence[int], words: int) -> None:
        width, (whole, rest) = self.queries.width, divmod(self.values.count, self.value_rows)
        for first, count, rows in ((0, whole, self.value_rows), (whole, int(rest > 0), rest)):
            if count:
                with b.loop(first, first + count) as tile:
                    acc, column = Tile(b, rows, widths, self.micro), tile * self.value_rows
                    v, strides = b.local + self.staged + column, (1, self.value_floats)
                    acc.multiply(v, strides, b.local + self.scores, width, words, self.unroll)
                    own = sums + column * width
                    for row, at, _, value in acc.cells():
                        to, factor = own + (row * width + at), b.load(b.local + (self.fading + at))
                        b.store(to, b.fma(b.load(to), factor, value))

    def _finish(
        self, b: Builder, head: list[Expr], state: Pointer, start: Expr, held: Expr
    ) -> None:
        with b.loop(0, held) as query, b.loop(0, self.values.panels) as vector:
            scale = b.constant(1.0) / b.load(state + self.totals + query, stride=0)
            for _, column, (count,) in self.values.variants(b, vector):
                first = state + self.sums + (column * self.queries.width + query)
                value = b.let(b.load(first, count, self.queries.width) * scale)
                Epilogue(b, self.kernel, (*head, start + query, column)).store(value, (0, 0), count)
