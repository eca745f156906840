"""Matrix products and convolutions on tensor cores. `tensor_code` writes them.

for block (split of the depth, batch, tile of columns, tile of rows):
    start copying the first rounds' weights, while the kernel before still runs
    for round:
        all threads start copying the tiles of a later round to shared memory
        for step in this warp's slice of the round: multiply fragments, 32 bytes deep
    sum the slices in shared memory, then finish and store
with more than one split: a second phase sums the splits, then finishes and stores

`Tensor` loads fragments into registers, for `mma.sync`. In `Warpgroup`, four warps multiply them
where they lie, with `wgmma`. Only sm_90 has that, and it needs that to reach its peak.
"""

from __future__ import annotations

from functools import partial

from crosstune.arithmetic import ceil_div
from crosstune.dtypes import HALVES
from crosstune.kernel import steps
from crosstune.kernel.geometry import factors
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.space.gpu import tensor_code
from crosstune.space.gpu.product import product_of
from crosstune.space.gpu.shared_tile import SIDE, step_depth
from crosstune.space.gpu.splits import splits_fit, summing_cycles, with_splits
from crosstune.space.gpu.tensor_tiling import TensorTiling
from crosstune.space.gpu.work import MMA_CYCLES, WARP, GpuWork, fits, up_to
from crosstune.space.sketch import Choices, Phase, Program, Sketch

_MOST_COPIES = 40  # By one thread in one round.
_MOST_THREADS = 512
_LARGEST_BODY = 256  # Instructions that multiply.
_WARPGROUP_CYCLES = 4  # For as much as one `mma.sync` does.


class Tensor(TensorTiling, Sketch):
    name = "gpu_tensor"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        if (
            factors(kernel) != (0, 1)
            or kernel.precision == "float32"
            or not device.has_tensor_cores
        ):
            return None
        p = product_of(kernel)
        whole_steps = ceil_div(p.depth, step_depth(kernel.precision))
        return {
            "warp_rows": up_to((16, 32, 48, 64), p.rows),
            "warp_columns": up_to((16, 32, 48, 64), p.columns),
            "row_warps": up_to((1, 2, 4, 8), ceil_div(p.rows, SIDE)),
            "column_warps": up_to((1, 2, 3, 4), ceil_div(p.columns, SIDE)),
            "slices": up_to((1, 2, 4, 8), whole_steps),
            "steps": up_to((1, 2, 3, 4, 6, 8), whole_steps),
            "splits": up_to((1, 2, 3, 4, 6, 8, 9, 12, 16, 32), whole_steps // 4),
            "stages": (2, 3, 4, 5, 6, 8, 12),
            "prefetch": (0, 1) if kernel.inputs[1].constant and p.along_depth[1] else (0,),
        }

    def plausible(self) -> bool:
        p, pipeline = self.product, self.pipeline
        least_rows = SIDE * (4 if self.by_warpgroup else 1)
        return (
            fits(self.device, self.blocks, self.threads, self.registers, self.shared_bytes)
            and self.threads <= _MOST_THREADS
            and sum(self.copies) <= _MOST_COPIES
            and (self.by_warpgroup or self.steps * self.sums // 4 <= _LARGEST_BODY)
            and pipeline.ahead >= 1
            and pipeline.stages <= max(self.rounds * 4 // 3, 2)
            and (pipeline.ahead < self.rounds or not self.prefetches)
            and splits_fit(p, self.splits, self.rounds * self.depth)
            and self.depth < 2 * max(p.depth, step_depth(self.kernel.precision))
            and self.rows < 2 * max(p.rows, least_rows)
            and self.columns < 2 * max(p.columns, SIDE)
        )

    def primitives(self) -> list[Primitive]:
        p, (rows, columns) = self.product, self.fragments
        return [
            Primitive("split", (p.rows, rows, self.row_warps, 1, SIDE), ("row",)),
            Primitive("split", (p.columns, 1, self.column_warps, columns, SIDE), ("column",)),
            Primitive("split", (p.depth, self.slices, self.depth // self.slices), ("k",)),
            Primitive("rfactor", (self.splits, self.slices), ("k",)),
            Primitive("cache_write", (self.sums,), ("local",)),
            Primitive("cache_read", (self.pipeline.stages,), ("shared",)),
            Primitive("vectorize", tuple(tile.width for tile in self.tiles), ("shared",)),
            Primitive("prefetch", (self.prefetches,), ("weight",)),
            Primitive("bind", (self.blocks,), ("blockIdx.x",)),
            Primitive("bind", (self.threads,), ("threadIdx.x",)),
            Primitive("other", (self.steps,), ("wgmma" if self.by_warpgroup else "mma",)),
        ]

    def work(self) -> GpuWork:
        p, pipeline, (left, right) = self.product, self.pipeline, self.tiles
        products, (rows, columns) = self.steps * self.sums // 4, self.fragments
        if self.by_warpgroup:
            multiplying, read_cycles = 6 * self.steps * rows, self.steps * rows * (4 + columns)
        else:
            roundings = 1 if self.kernel.precision in HALVES else 9
            multiplying = products + roundings * self.steps * (rows + columns)
            read_cycles = 4 * self.steps * (rows + columns)
        copying = self.copies[0] * (p.address_instructions / 2 + 2) + self.copies[1] * 4
        copying += sum(10 * tile.copies(self.threads) for tile in self.tiles if tile.width == 1)
        moved = sum(
            tile.size_bytes * max(1, 8 / (tile.width * tile.item_bytes)) for tile in self.tiles
        )
        finishing = 2 * steps.vector_ops(self.kernel.epilogue) * (self.splits == 1)
        pieces, width = self.results.pieces, self.results.width
        ending = self.sums / 2 + pieces * (15 + width * (1.25 * self.slices + finishing))
        per_round = multiplying + copying + 20
        ahead = pipeline.ahead if left.is_asynchronous and right.is_asynchronous else 1
        return GpuWork(
            blocks=self.blocks,
            threads=self.threads,
            instructions=self.rounds * (per_round + 20) + ending + 3 * copying + 60,
            useful_instructions=p.outputs * p.depth * right.item_bytes / 32,
            registers=self.registers,
            shared_bytes=self.shared_bytes,
            shared_cycles=self.rounds * (read_cycles + pipeline.stage_bytes / 4 / self.threads)
            + 3 * self.sums,
            tensor_cycles=self.rounds
            * products
            * (_WARPGROUP_CYCLES if self.by_warpgroup else MMA_CYCLES),
            waits=1
            + (self.rounds - ahead) / ahead / (1 + self.prefetches / 2)
            + (not self.results.is_early) * pieces / 8,
            traffic_bytes=self.rounds * moved + 2 * self.rows * self.columns,
            weight_bytes=right.item_bytes
            * p.batches
            * p.depth
            * p.columns
            * self.kernel.inputs[1].constant,
            later_cycles=summing_cycles(p, self.splits, self.device),
            more={
                "register_tile": self.sums,
                "block_depth": self.depth,
                "staging_rounds": self.rounds,
                "round_ops": products,
                "input_load": left.width,
                "weight_load": right.width,
                "input_run": left.length,
                "weight_run": right.length,
                "input_copies": self.copies[0],
                "weight_copies": self.copies[1],
                "ops_per_moved": products * self.threads / moved,
                "ops_per_bank_cycle": products / read_cycles,
                "slices": self.slices,
                "splits": self.splits,
                "stages": pipeline.stages,
                "early_share": pipeline.ahead / self.rounds,
                "prefetches": self.prefetches,
                "panel_bytes": left.panel_bytes,
                "result_pieces": pieces,
                "warps_together": 4 if self.by_warpgroup else 1,
                "tile_share": p.outputs
                * p.depth
                / (self.blocks * self.rows * self.columns * self.rounds * self.depth),
            },
        )

    def program(self) -> Program:
        multiply = partial(tensor_code.multiply, self)
        main = Phase(self.blocks, multiply, self.threads, self.shared_bytes)
        return with_splits(main, self.product, self.splits)


class Warpgroup(Tensor):
    name = "gpu_warpgroup"
    version = 1
    by_warpgroup = True

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        usable = device.isa == "sm_90" and kernel.precision in HALVES
        if not (usable and (common := Tensor.choices(kernel, device))):
            return None
        if not all((p := product_of(kernel)).along_depth) or p.rows <= WARP:
            return None
        return common | {
            "warp_rows": up_to((16, 32), ceil_div(p.rows, 4)),
            "warp_columns": up_to((16, 32, 48, 64, 96, 128, 144, 192, 256), p.columns),
            "row_warps": up_to((4, 8, 12, 16), ceil_div(p.rows, SIDE)),
            "column_warps": common["column_warps"][:2],
            "slices": common["slices"][:3],
            "steps": up_to((1, 2, 4, 8, 12, 16), ceil_div(p.depth, SIDE)),
        }
