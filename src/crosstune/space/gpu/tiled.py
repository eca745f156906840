"""Matrix products and convolutions, in block and register tiles. `tiled_code` writes it.

for block (split of the depth, batch, tile of columns, tile of rows):
    for round:
        all threads start copying the tiles of a later round to shared memory
        for depth in this thread's slice of the round: accumulate a register tile
    sum the slices in shared memory, then finish and store
with more than one split: a second phase sums the splits, then finishes and stores

At batch 1 most layers have too few outputs to fill a GPU with large register tiles. Slices and
splits make up the threads from the depth.
"""

from __future__ import annotations

from functools import partial

from crosstune.arithmetic import ceil_div
from crosstune.kernel import steps
from crosstune.kernel.geometry import factors
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.space.gpu import tiled_code
from crosstune.space.gpu.product import product_of
from crosstune.space.gpu.splits import splits_fit, summing_cycles, with_splits
from crosstune.space.gpu.tiling import BlockTiling
from crosstune.space.gpu.work import WARP, GpuWork, fits, up_to
from crosstune.space.sketch import Choices, Phase, Program, Sketch

_MOST_COPIES = 24  # By one thread in one round. Each keeps an address in registers.
_MOST_SUMS = 96
_LARGEST_BODY = 1600  # Multiply-adds. More takes long to compile, and misses the cache.


class Tiled(BlockTiling, Sketch):
    name = "gpu_tiled"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        if factors(kernel) != (0, 1) or kernel.precision != "float32":
            return None
        p = product_of(kernel)
        splits = 1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 24, 32, 64
        return {
            "thread_rows": up_to((1, 2, 3, 4, 6, 7, 8), p.rows),
            "thread_columns": up_to((1, 4, 8, 12), p.columns),
            "row_threads": up_to((1, 2, 4, 8, 16, 32, 64), max(p.rows, WARP // p.columns)),
            "column_threads": up_to((1, 2, 4, 6, 8, 12, 16, 32, 64), max(p.columns, WARP)),
            "slices": up_to((1, 2, 4, 8, 16, 32), ceil_div(p.depth, 4)),
            "slice_depth": up_to((4, 8, 16, 32), p.depth),
            "splits": up_to(splits, p.depth // 32),
            "stages": (2, 3, 4),
            "unroll": (4, 8, 16, 32),
        }

    def plausible(self) -> bool:
        p = self.product
        least = self.threads == WARP and self.sums == 1
        return (
            fits(self.device, self.blocks, self.threads, self.registers, self.shared_bytes)
            and self.sums <= _MOST_SUMS
            and sum(self.copies) <= _MOST_COPIES
            and self.unroll <= self.slice_depth
            and self.unroll * self.sums <= _LARGEST_BODY
            and self.stages <= self.rounds + 1
            and splits_fit(p, self.splits, self.rounds * self.depth)
            and self.depth < 2 * max(p.depth, 4)
            and (least or (self.rows < 2 * p.rows and self.columns < 2 * p.columns))
            and (self.thread_columns > 1 or p.columns < 16 or self.thread_rows == 1)
        )

    def primitives(self) -> list[Primitive]:
        p, lanes = self.product, min(self.thread_columns, 4)
        vectors = self.thread_columns // lanes
        return [
            Primitive("split", (p.rows, self.thread_rows, self.row_threads, 1, 1), ("row",)),
            Primitive("split", (p.columns, vectors, self.column_threads, 1, lanes), ("column",)),
            Primitive("split", (p.depth, self.slices, self.slice_depth), ("k",)),
            Primitive("rfactor", (self.splits, self.slices), ("k",)),
            Primitive("cache_write", (self.sums,), ("local",)),
            Primitive("cache_read", (self.stages,), ("shared",)),
            Primitive("vectorize", self.widths, ("shared",)),
            Primitive("bind", (self.blocks,), ("blockIdx.x",)),
            Primitive("bind", (self.threads,), ("threadIdx.x",)),
            Primitive("pragma", (self.unroll * self.sums,), ("auto_unroll_max_step",)),
        ]

    def work(self) -> GpuWork:
        p, round_ops = self.product, self.sums * self.slice_depth
        vectors = ceil_div(self.thread_columns, 4)
        reads = self.slice_depth * (self.thread_rows / 4 + vectors)
        # Lanes that read the same vector are served together.
        read_cycles = self.slice_depth * (
            self.thread_rows / 4 * (2 if self.column_threads > 1 else 4)
            + vectors * (1 if self.thread_columns == 1 else 2 if self.row_threads > 1 else 4)
        )
        copying = self.copies[0] * (p.address_instructions + 2) + self.copies[1] * 6
        staged = (self.rows + self.columns) * self.depth
        moved = self.depth * sum(
            extent * (1 if width == 4 else 2)
            for extent, width in zip((self.rows, self.columns), self.widths, strict=True)
        )
        results = ceil_div(self.rows * self.columns, self.threads * self.result_width)
        finishing = 0 if self.splits > 1 else 2 * steps.vector_ops(self.kernel.epilogue)
        ending = self.sums / 4 + results * (
            20 + self.result_width * (1.25 * self.slices + finishing)
        )
        per_round = round_ops + reads + copying + 12 + 3 * self.slice_depth / self.unroll
        return GpuWork(
            blocks=self.blocks,
            threads=self.threads,
            instructions=self.rounds * per_round + ending + 4 * copying + 40,
            useful_instructions=p.outputs * p.depth,
            registers=self.registers,
            shared_bytes=self.shared_bytes,
            shared_cycles=self.rounds * (read_cycles + staged / self.threads) + 2 * self.sums,
            waits=1
            + (self.rounds - 1) / (self.stages - 1) / (1 + per_round / 200)
            + ceil_div(results, 4) * bool(finishing),
            traffic_bytes=4 * (self.rounds * moved + self.rows * self.columns),
            weight_bytes=4 * p.batches * p.depth * p.columns * self.kernel.inputs[1].constant,
            later_cycles=summing_cycles(p, self.splits, self.device),
            more={
                "register_tile": self.sums,
                "block_depth": self.depth,
                "inner_depth": self.slice_depth,
                "staging_rounds": self.rounds,
                "round_ops": round_ops,
                "unrolled_share": self.unroll / self.slice_depth,
                "last_axis_threads": self.column_threads,
                "input_load": self.widths[0],
                "weight_load": self.widths[1],
                "input_run": self.depth,
                "weight_run": self.columns,
                "input_copies": self.rows * self.depth / self.threads,
                "weight_copies": self.columns * self.depth / self.threads,
                "input_reuse": self.thread_columns,
                "weight_reuse": self.thread_rows,
                "staged_per_thread": staged / self.threads,
                "ops_per_staged": round_ops * self.threads / staged,
                "ops_per_moved": round_ops * self.threads / moved,
                "ops_per_load": self.sums / (self.thread_rows + self.thread_columns),
                "ops_per_bank_cycle": round_ops / read_cycles,
                "row_threads": self.row_threads,
                "slices": self.slices,
                "splits": self.splits,
                "stages": self.stages,
            },
        )

    def program(self) -> Program:
        multiply = partial(tiled_code.multiply, self)
        main = Phase(self.blocks, multiply, self.threads, self.shared_bytes)
        return with_splits(main, self.product, self.splits)
