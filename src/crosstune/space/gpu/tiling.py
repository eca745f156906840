"""The sizes that follow from the tiled sketch's decisions, for its features and its code."""

from __future__ import annotations

from crosstune.arithmetic import ceil_div
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device
from crosstune.space.gpu.product import product_of
from crosstune.space.gpu.work import INDEX_REGISTERS
from crosstune.space.sketch import Decisions


class BlockTiling:
    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        self.kernel, self.device, self.product = kernel, device, product_of(kernel)
        p = self.product
        self.thread_rows, self.thread_columns = d["thread_rows"], d["thread_columns"]
        self.row_threads, self.column_threads = d["row_threads"], d["column_threads"]
        self.slices, self.slice_depth, self.splits = d["slices"], d["slice_depth"], d["splits"]
        self.stages, self.unroll = d["stages"], d["unroll"]

        self.threads = self.slices * self.row_threads * self.column_threads
        self.rows = self.thread_rows * self.row_threads
        self.columns = self.thread_columns * self.column_threads
        self.depth = self.slices * self.slice_depth
        self.rounds = ceil_div(p.depth, self.depth * self.splits)
        tiles = ceil_div(p.columns, self.columns), ceil_div(p.rows, self.rows)
        self.grid = self.splits, p.batches, *tiles
        self.blocks = self.splits * p.batches * tiles[0] * tiles[1]

        # An odd count of vectors in a row puts adjacent rows in different banks.
        self.left_pitch = 4 * (self.depth // 4 | 1)
        self.stage_floats = self.rows * self.left_pitch + 4 * ceil_div(self.depth * self.columns, 4)
        self.sum_pitch = self.columns + (4 if self.columns % 16 == 0 else 0)
        self.buffers = min(self.stages, self.rounds)
        floats = max(self.buffers * self.stage_floats, self.slices * self.rows * self.sum_pitch)
        self.shared_bytes = 4 * floats
        self.widths = p.widths[0], p.widths[1] if self.columns % 4 == 0 else 1
        self.result_width = 4 if self.columns % 4 == 0 == p.columns % 4 else 1
        self.copies = tuple(
            ceil_div(extent * self.depth // width, self.threads)
            for extent, width in zip((self.rows, self.columns), self.widths, strict=True)
        )
        self.sums = self.thread_rows * self.thread_columns
        held = 4 * self.thread_rows + 2 * self.thread_columns
        self.registers = INDEX_REGISTERS + self.sums + held + 3 * sum(self.copies)
