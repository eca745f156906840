"""The sizes that follow from the tensor-core sketches' decisions, for features and for code."""

from __future__ import annotations

from typing import ClassVar

from crosstune.arithmetic import ceil_div
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device
from crosstune.space.gpu.pipeline import Pipeline
from crosstune.space.gpu.product import product_of
from crosstune.space.gpu.result_tile import ResultTile
from crosstune.space.gpu.shared_tile import SIDE, Extent, SharedTile, step_depth
from crosstune.space.gpu.work import INDEX_REGISTERS, WARP
from crosstune.space.sketch import Decisions


class TensorTiling:
    by_warpgroup: ClassVar[bool] = False

    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        self.kernel, self.device, self.product = kernel, device, product_of(kernel)
        p = self.product
        self.warp_rows, self.warp_columns = d["warp_rows"], d["warp_columns"]
        self.row_warps, self.column_warps = d["row_warps"], d["column_warps"]
        self.slices, self.steps, self.splits = d["slices"], d["steps"], d["splits"]
        self.prefetches = d["prefetch"]

        self.threads = WARP * self.slices * self.row_warps * self.column_warps
        self.rows = self.warp_rows * self.row_warps
        self.columns = self.warp_columns * self.column_warps
        self.depth = self.slices * self.steps * step_depth(kernel.precision)
        self.rounds = ceil_div(p.depth, self.depth * self.splits)
        tiles = ceil_div(p.columns, self.columns), ceil_div(p.rows, self.rows)
        self.grid = self.splits, p.batches, *tiles
        self.blocks = self.splits * p.batches * tiles[0] * tiles[1]
        self.extents = (
            Extent("first_row", p.rows, p.rows % self.rows != 0),
            Extent("first_column", p.columns, p.columns % self.columns != 0),
        )

        self.tiles = [
            SharedTile(kernel, side, outer, self.depth, p.along_depth[side], p.runs[side])
            for side, outer in enumerate((self.rows, self.columns))
        ]
        stage_bytes = sum(tile.size_bytes for tile in self.tiles)
        self.pipeline = Pipeline(self.rounds, d["stages"], stage_bytes, int(self.by_warpgroup))
        shape = self.slices, self.rows, self.columns
        self.results = ResultTile(kernel, *self.extents, shape, self.threads, self.splits == 1)
        self.shared_bytes = max(self.pipeline.size_bytes, self.results.size_bytes)
        self.copies = [tile.copies(self.threads) for tile in self.tiles]
        self.fragments = self.warp_rows // SIDE, self.warp_columns // SIDE
        self.sums = self.warp_rows * self.warp_columns // WARP
        words = 0 if self.by_warpgroup else 8 * sum(self.fragments)
        held = self.results.held_registers + words + 3 * min(sum(self.copies), 24)
        self.registers = INDEX_REGISTERS + self.sums + held
