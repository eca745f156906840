"""A dense layer whose weights are in blocks, for one token or for many.

for share of rows, share of panels (tasks, in either order):
    normalise this task's rows, and round them into scratch
    for panel of columns:
        maybe unpack it into scratch, once for all the tiles
        for tile of rows:
            for block of the depth: multiply, and add the sums times both scales to the totals
            run the gate and the epilogue

Each task prepares its rows for itself, which for one token costs less than a barrier would.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from crosstune.arithmetic import ceil_div
from crosstune.kernel import steps
from crosstune.kernel.blocks import Format
from crosstune.kernel.decoding import gates
from crosstune.kernel.types import Kernel, operand_bytes
from crosstune.records.types import Device, Primitive
from crosstune.sizes import smaller
from crosstune.space.cpu.decoding import activations
from crosstune.space.cpu.decoding.weights import PackedBlock, StagedBlock, staged_vectors
from crosstune.space.cpu.elementwise import Epilogue, emit_steps
from crosstune.space.cpu.microkernel import FMA, microkernel_of
from crosstune.space.cpu.shares import TaskGrid, divisors, largest_share, task_counts
from crosstune.space.cpu.tile import (
    LINE_FLOATS,
    Columns,
    StepLoader,
    Tile,
    panel_task_counts,
    row_choices,
    tile_primitives,
)
from crosstune.space.cpu.work import Work, overflow
from crosstune.space.scaling import Scaling
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr, Pointer

_MOST_VECTORS, _FEW_REGISTERS = 6, 16
_PIPES_FOR_FLOATS = 0.5  # Integer additions, shifts and masks have twice as many.


class Dense(Sketch):
    name = "dense"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        if kernel.op != "dense" or (form := Format.of(kernel)).lanes != device.lanes:
            return None
        height, width = kernel.output.shape
        vectors = row_choices(ceil_div(width, device.lanes), _MOST_VECTORS // gates(kernel))
        return {
            "rows": row_choices(height),
            "vectors": vectors,
            "unroll": tuple(n for n in divisors(form.steps) if n <= max(8, form.parts)),
            "staged": (0, 1),
            "lines_ahead": (0, 8, 16, 32, 64),
            "row_tasks": task_counts(ceil_div(height, 4), device),
            "panel_tasks": panel_task_counts(1, width, vectors, device),
            "threads_split_panels": (0, 1),
        }

    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        self.kernel, self.device, self.form = kernel, device, (form := Format.of(kernel))
        (self.height, width), self.blocks = kernel.output.shape, kernel.inputs[1].shape[1]
        self.micro = replace(microkernel_of(kernel), swapped=True)  # The weights are unsigned.
        self.rows, self.unroll, self.staged = d["rows"], d["unroll"], d["staged"]
        self.columns, self.ahead = Columns(1, width, d["vectors"], form.lanes), d["lines_ahead"]
        self.tasks = TaskGrid(d["row_tasks"], d["panel_tasks"], d["threads_split_panels"])
        self.tiles, self.streams = ceil_div(self.height, self.rows), d["vectors"] * gates(kernel)
        self.row_words = self.blocks * activations.record_words(form)
        self.task_rows = smaller(ceil_div(self.tiles, self.tasks.rows) * self.rows, self.height)
        cells = self.rows * self.streams
        self.registers = cells + min(self.rows, self.streams) + form.dot.cost
        self.registers += (min(self.streams, self.rows) + 1) * (form.parts > 1 and not self.staged)
        # Integer sums last for one block. Their totals wait in scratch if there is no more room.
        self.totals_fit = not form.is_integer or self.registers + cells <= device.registers
        # Offsets in scratch, which opens with the totals.
        self.panel_at = cells * form.lanes
        self.staged_block = self.streams * staged_vectors(form) * form.lanes
        self.rows_at = self.panel_at + self.staged * self.blocks * self.staged_block

    def plausible(self) -> bool:
        form, tasks = self.form, self.tasks
        fullest = min(self.height * self.columns.total_vectors // 2, 4)
        return (
            self.registers <= self.device.registers
            and (self.totals_fit or self.device.registers <= _FEW_REGISTERS)
            and (self.height == 1 or self.rows * self.streams >= fullest)
            and (self.tiles > 1 if self.staged else self.unroll % form.parts == 0)
            and tasks.rows <= self.tiles
            and tasks.panels <= self.columns.panels
            and tasks.plausible(64, self.device)
        )

    def primitives(self) -> list[Primitive]:
        columns, tasks, form = self.columns, self.tasks, self.form
        task_panels = ceil_div(columns.panels, tasks.panels)
        return [
            Primitive("split", (self.height, self.task_rows, self.rows), ("row",)),
            Primitive("split", (columns.count, task_panels, columns.width), ("column",)),
            Primitive("split", (self.blocks * form.steps, form.steps), ("depth",)),
            tasks.primitive(),
            Primitive("cache_read", (self.staged,), ("panel",)),
            Primitive("prefetch", (self.ahead,), ("weights",)),
            *tile_primitives(self.rows, self.streams, self.unroll, form.steps, form.lanes),
        ]

    def work(self) -> Work:
        form, columns, tasks, device = self.form, self.columns, self.tasks, self.device
        vectors, depth = columns.total_vectors * gates(self.kernel), self.kernel.inputs[0].shape[1]
        cells, blocks = self.tiles * self.rows * vectors, self.blocks
        unpacked = (tasks.rows if self.staged else self.tiles) * vectors * blocks
        to_unpack = 0 if form.parts == 1 else 4 if form.scales and not form.is_integer else 1.5
        prepared = self.height * tasks.panels * depth / form.lanes
        weights, panel = self.kernel.inputs[1].span, 4 * blocks * self.streams * form.block_words
        panel = 4 * blocks * self.staged_block if self.staged else panel
        tile_rows, task_rows = 4 * self.rows * self.row_words, 4 * self.task_rows * self.row_words
        passes = self.tiles * columns.panels
        spilled = cells * blocks * (not self.totals_fit)
        return Work(
            vector_ops=cells * blocks * (form.steps + 2 * form.is_integer)
            + unpacked * form.steps * to_unpack * _PIPES_FOR_FLOATS
            + prepared * (2 + 5 * form.is_integer)
            + cells * steps.vector_ops((*self.kernel.prologue, *self.kernel.epilogue)),
            loads=passes * blocks * (form.steps + 2 * form.is_integer) * (self.rows + self.streams)
            + spilled,
            stores=cells + prepared + spilled + unpacked * form.steps * self.staged,
            tasks=tasks.count,
            registers=self.registers,
            chains=self.rows * self.streams * (4 if form.is_integer else 1),
            loops=passes * (1 + blocks / 8 * (self.unroll < form.steps)),
            body_ops=self.rows * self.streams * self.unroll,
            vector_fill=columns.fill * self.height / (self.tiles * self.rows),
            largest_task=largest_share(self.tiles, tasks.rows)
            * largest_share(columns.panels, tasks.panels),
            l1_footprint_bytes=panel + tile_rows,
            l2_footprint_bytes=panel + task_rows,
            l2_traffic_bytes=passes * panel * overflow(panel + tile_rows, device.l1_bytes)
            + passes * tile_rows * overflow(panel + task_rows, device.l1_bytes),
            l3_traffic_bytes=operand_bytes(self.kernel, False)
            + weights * (tasks.rows - 1) * overflow(weights / tasks.panels, device.l2_bytes)
            + passes * tile_rows * overflow(panel + task_rows, device.l2_bytes),
            weight_bytes=weights * tasks.weight_readers(device),
            prefetched=bool(self.ahead),
            dot=form.dot,
            dot_ops=cells * blocks * form.steps,
        )

    def scaling(self) -> Scaling:
        counts = {"row_tasks": self.tiles, "panel_tasks": self.columns.panels}
        return Scaling(self.tiles * self.rows, counts, {"rows": self.height})

    def program(self) -> Program:
        scratch = self.rows_at + self.task_rows * self.row_words
        return Program((Phase(self.tasks.count, self._emit),), local_floats=scratch)

    def _emit(self, b: Builder) -> None:
        columns, rows, stream_words = self.columns, self.rows, self.blocks * self.form.block_words
        row_task, panel_task = self.tasks.locate(b)
        first, stop = b.share(row_task, self.tasks.rows, self.tiles)
        top = b.min(first * rows, self.height - rows)
        panels = b.share(panel_task, self.tasks.panels, columns.panels)
        for line in range(self.ahead):  # They arrive while the rows are prepared.
            b.prefetch(
                b.packed(1) + panels[0] * (self.streams * stream_words) + line * LINE_FLOATS, 1
            )
        with b.loop(top, b.min(stop * rows, self.height)) as row:
            to = b.local + self.rows_at + (row - top) * self.row_words
            activations.prepare_row(b, self.kernel, row, to)
        with b.loop(*panels) as panel:
            packed = b.packed(1) + panel * (self.streams * stream_words)
            for _, start, widths in columns.variants(b, panel):
                streams = len(widths) * gates(self.kernel)
                if self.staged:
                    with b.loop(0, self.blocks) as block:
                        to = b.local + self.panel_at + block * self.staged_block
                        for v, weights in enumerate(self._packed(b, packed, block, streams)):
                            weights.stage(to + v * (self.staged_block // self.streams))
                with b.loop(first, stop) as tile:
                    row = b.min(tile * rows, self.height - rows)
                    left = b.local + self.rows_at + (row - top) * self.row_words
                    self._multiply(b, left, packed, tile - first, streams)
                    self._finish(b, row, start, widths)

    def _packed(self, b: Builder, panel: Pointer, block: Expr, streams: int) -> list[PackedBlock]:
        """Returns one packed block of each stream. It prefetches in the order of the addresses."""
        form, words = self.form, self.streams * self.form.block_words
        if self.ahead and not self.staged:
            lead = self.ahead * LINE_FLOATS + self.blocks * (words - form.block_words)
            for line in range(0, words, LINE_FLOATS):
                b.prefetch(panel + block * words + (lead + line), level=1)
        at = panel + block * form.block_words
        return [
            PackedBlock(b, form, at + v * self.blocks * form.block_words) for v in range(streams)
        ]

    def _weights(
        self, b: Builder, packed: Pointer, later: Pointer, block: Expr, streams: int
    ) -> Sequence[PackedBlock | StagedBlock]:
        """Returns one block of each stream. A staged panel's tiles prefetch from `later` on."""
        if not self.staged:
            return self._packed(b, packed, block, streams)
        form, at = self.form, b.local + self.panel_at + block * self.staged_block
        if self.ahead:
            b.prefetch(later + block * LINE_FLOATS, level=2)
        words = staged_vectors(form) * form.lanes
        return [StagedBlock(b, form, at + v * words) for v in range(streams)]

    def _add_block(
        self, tile: Tile, record: Pointer, weights: Sequence[PackedBlock | StagedBlock]
    ) -> None:
        steps_per_word = 1 if self.staged else self.form.parts

        def loader(index: Expr, count: int) -> StepLoader:
            word = index * (count // steps_per_word)
            return lambda step, v: [weights[v].step(word, step)]

        tile.accumulate(record, (self.row_words, 1), loader, self.form.steps, self.unroll)

    def _multiply(
        self, b: Builder, left: Pointer, packed: Pointer, nth: Expr, streams: int
    ) -> None:
        """Leaves the totals of the task's `nth` tile in scratch."""
        form, micro, widths = self.form, self.micro, [b.lanes] * streams
        cells = list(itertools.product(range(self.rows), range(streams)))
        places = {(r, v): b.local + (r * self.streams + v) * form.lanes for r, v in cells}
        totals = None
        if self.totals_fit:
            totals = Tile(b, self.rows, widths, FMA if form.is_integer else micro)
        else:
            for place in places.values():
                b.store(place, b.constant(0.0))
        # The first few tiles fetch the next panel.
        words = self.streams * form.block_words
        later = packed + self.blocks * words + b.min(nth * LINE_FLOATS, words) * self.blocks
        with b.loop(0, self.blocks) as block:
            weights = self._weights(b, packed, later, block, streams)
            record = left + block * activations.record_words(form)

            @cache
            def field(row: int, place: int) -> Expr:
                return b.load(record + (row * self.row_words + form.steps + place), stride=0)

            if totals and not form.is_integer:
                self._add_block(totals, record, weights)
            else:
                starts = (field(r, activations.START) for r in range(self.rows))
                tile = Tile(
                    b, self.rows, widths, micro, [micro.words_as_sums(b, x) for x in starts]
                )
                self._add_block(tile, record, weights)
                scale_of = cache(lambda v: weights[v].scale())
                for r, v in cells:
                    total = totals.sums[r][v].value if totals else b.load(places[r, v])
                    scale = scale_of(v) * field(r, activations.SCALE)
                    total = b.fma(micro.sums_as_floats(b, tile.sums[r][v].value), scale, total)
                    if form.zeros:
                        total = b.fma(weights[v].shift(), field(r, activations.TOTAL), total)
                    totals.sums[r][v].set(total) if totals else b.store(places[r, v], total)
        if totals:
            totals.save(b.local, self.streams * form.lanes)

    def _finish(self, b: Builder, first_row: Expr, start: Expr, widths: Sequence[int]) -> None:
        kernel, epilogue = self.kernel, Epilogue(b, self.kernel, (first_row, start))
        with b.loop(0, self.rows) as row:
            for v, width in enumerate(widths):
                at = b.local + row * (self.streams * b.lanes) + v * gates(kernel) * b.lanes
                value = b.load(at)
                if kernel.prologue:
                    gate = emit_steps(b, kernel.prologue, value, b.index)
                    value = b.let(gate * b.load(at + b.lanes))
                epilogue.store(value, (row, v * b.lanes), width)
