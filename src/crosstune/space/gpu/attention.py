"""Attention as one kernel on tensor cores. Its scores never leave the registers.

for block (batch, tile of queries):
    for round:
        all threads start copying the keys and values of a later round to shared memory
        for this warp's 16 queries, and its slice of the round's keys:
            scores = prologue(queries x keys)
            raise each query's maximum, and scale its total and its sums to that
            sums += exp(scores - maximum) x values
    combine the slices in shared memory, divide by the totals, then finish and store

Slices make up the threads where there are few queries. In float32, each product is three in tf32.
"""

from __future__ import annotations

import math
from functools import partial

from crosstune.arithmetic import ceil_div, round_up
from crosstune.dtypes import HALVES
from crosstune.kernel import steps
from crosstune.kernel.attention import is_plain_attention
from crosstune.kernel.types import Kernel, Shape
from crosstune.records.types import Device, Primitive
from crosstune.space.gpu.elementwise import evaluate, literal, loaded_inputs
from crosstune.space.gpu.pipeline import Pipeline
from crosstune.space.gpu.product import run_length
from crosstune.space.gpu.result_tile import ResultTile
from crosstune.space.gpu.shared_tile import SIDE, Extent, SharedTile, step_depth
from crosstune.space.gpu.work import INDEX_REGISTERS, MMA_CYCLES, WARP, GpuWork, fits, up_to
from crosstune.space.gpu.writer import CodeWriter, dot, offset, unravel, value_type
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

_NOTHING = literal(-math.inf, "float32")
_LARGEST_BODY = 600  # Instructions that multiply.
_MOST_COPIES = 32  # Whose addresses are kept in registers.
_ROUNDED = {"tf32": 16, "float32": 64}  # Registers for fragments as the instruction takes them.


class Attention(Sketch):
    name = "gpu_attention"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        if not is_plain_attention(kernel) or not device.has_tensor_cores:
            return None
        queries, keys = (x.shape[-2] for x in kernel.inputs[:2])
        return {
            "query_warps": up_to((1, 2, 4, 8), ceil_div(queries, SIDE)),
            "warp_keys": up_to((16, 32, 48, 64, 128), keys),
            "slices": up_to((1, 2, 4, 8), ceil_div(keys, SIDE)),
            "stages": (2, 3),
        }

    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        self.kernel, self.device = kernel, device
        self.query_warps, self.warp_keys, self.slices = (
            d["query_warps"],
            d["warp_keys"],
            d["slices"],
        )
        q, k, v = kernel.inputs[:3]
        self.threads, self.step = (
            WARP * self.query_warps * self.slices,
            step_depth(kernel.precision),
        )
        self.queries, self.keys = SIDE * self.query_warps, self.warp_keys * self.slices
        self.depth, self.columns = round_up(q.shape[-1], self.step), round_up(v.shape[-1], SIDE)
        self.grid = math.prod(q.shape[:-2]), ceil_div(q.shape[-2], self.queries)
        self.blocks, self.rounds = math.prod(self.grid), ceil_div(k.shape[-2], self.keys)
        self.rows = Extent("first_query", q.shape[-2], q.shape[-2] % self.queries != 0)
        self.head = Extent("0", q.shape[-1], q.shape[-1] < self.depth)
        self.width = Extent("0", v.shape[-1], v.shape[-1] < self.columns)

        self.tiles = [
            SharedTile(kernel, 0, self.queries, self.depth, True, run_length(q, -1)),
            SharedTile(kernel, 1, self.keys, self.depth, True, run_length(k, -1)),
            SharedTile(kernel, 2, self.columns, self.keys, False, run_length(v, -1)),
        ]
        stage_bytes = self.tiles[1].size_bytes + self.tiles[2].size_bytes
        self.pipeline = Pipeline(self.rounds, d["stages"], stage_bytes)
        shape = self.slices, self.queries, self.columns
        self.results = ResultTile(kernel, self.rows, self.width, shape, self.threads, True)
        staged_bytes = self.pipeline.size_bytes + self.tiles[0].size_bytes
        self.shared_bytes = max(staged_bytes, self.results.size_bytes)
        self.masks = loaded_inputs(kernel.prologue)
        self.products = self.warp_keys * (self.depth + self.columns) // (8 * self.step)
        self.products *= 3 if kernel.precision == "float32" else 1
        self.copies = sum(tile.copies(self.threads) for tile in self.tiles[1:])
        held = self.warp_keys * (2 + 2 * len(self.masks)) // 3 + self.results.held_registers
        held += 3 * min(self.copies, _MOST_COPIES) + _ROUNDED.get(kernel.precision, 0)
        self.registers = 2 * INDEX_REGISTERS + self.columns // 2 + held
        self.is_least = (self.threads, self.warp_keys, d["stages"]) == (WARP, SIDE, 2)

    def plausible(self) -> bool:
        """The smallest candidate always is, since the graph makes only kernels that it fits."""
        return self.is_least or (
            fits(self.device, self.blocks, self.threads, self.registers, self.shared_bytes)
            and self.products <= _LARGEST_BODY
            and self.pipeline.stages <= max(self.rounds, 2)
            and self.keys < 2 * max(self.kernel.inputs[1].shape[-2], SIDE)
        )

    def primitives(self) -> list[Primitive]:
        queries, keys = (x.shape[-2] for x in self.kernel.inputs[:2])
        return [
            Primitive("split", (queries, 1, self.query_warps, 1, SIDE), ("row",)),
            Primitive("split", (keys, self.slices, self.warp_keys), ("k",)),
            Primitive("rfactor", (1, self.slices), ("k",)),
            Primitive("cache_read", (self.pipeline.stages,), ("shared",)),
            Primitive("bind", (self.blocks,), ("blockIdx.x",)),
            Primitive("bind", (self.threads,), ("threadIdx.x",)),
        ]

    def work(self) -> GpuWork:
        kernel, pipeline = self.kernel, self.pipeline
        reads = (self.depth * (SIDE + self.warp_keys) + self.columns * self.warp_keys) / self.step
        softmax = self.warp_keys / 2 * (8 + 2 * steps.vector_ops(kernel.prologue))
        rounding = 0 if kernel.precision in HALVES else 3 * self.products
        per_round = self.products + rounding + reads / SIDE + softmax + self.columns / 2
        ending = self.results.pieces * (20 + self.slices * (10 + 1.25 * self.results.width))
        return GpuWork(
            blocks=self.blocks,
            threads=self.threads,
            instructions=self.rounds * (per_round + 6 * self.copies + 60) + ending + 100,
            useful_instructions=kernel.flops / 4 / self.step,
            registers=self.registers,
            shared_bytes=self.shared_bytes,
            shared_cycles=self.rounds * (reads + pipeline.stage_bytes / self.threads) / 4
            + self.columns,
            tensor_cycles=self.rounds * self.products * MMA_CYCLES,
            waits=1 + (self.rounds - 1) / pipeline.ahead / (1 + per_round / 200),
            traffic_bytes=self.rounds * pipeline.stage_bytes + 2 * self.tiles[0].size_bytes,
            more={
                "register_tile": (self.warp_keys + self.columns) / 2,
                "block_depth": self.keys,
                "staging_rounds": self.rounds,
                "round_ops": self.products,
                "weight_copies": self.copies,
                "slices": self.slices,
                "stages": pipeline.stages,
            },
        )

    def program(self) -> Program:
        phase = Phase(
            self.blocks, lambda s: _Writer(self, s).run(), self.threads, self.shared_bytes
        )
        return Program((phase,))


class _Writer:
    """A lane holds parts of two queries, 8 apart, which `h` counts. Four lanes share them."""

    def __init__(self, plan: Attention, s: CodeWriter) -> None:
        self.plan, self.s, self.kernel = plan, s, plan.kernel
        self.all_keys, self.groups = plan.kernel.inputs[1].shape[-2], plan.warp_keys // 8

    def _place(self, row: str, column: str, strides: Shape) -> str:
        batch = offset("batch", self.kernel.output.shape[:-2], strides[:-2])
        return f"{batch} + {dot((row, column), strides[-2:])}"

    def run(self) -> None:
        plan, s, pipeline = self.plan, self.s, self.plan.pipeline
        batch, tile = unravel("block", plan.grid)
        part, down = unravel("warp", (plan.slices, plan.query_warps))
        s.add(
            f"const unsigned batch = {batch}, first_query = {tile} * {plan.queries};",
            "const unsigned warp = WARP_NUMBER(), lane = thread % 32;",
            f"const unsigned slice = {part}, own_query = {down} * {SIDE};",
            f"float sums[{plan.columns // 8}][4] = {{0}}, totals[2] = {{0}}, other;",
            f"float maxima[2] = {{{_NOTHING}, {_NOTHING}}};",
        )
        plan.results.declare(s)
        queries = partial(self._source, 0)
        plan.tiles[0].fill(
            s, str(pipeline.size_bytes), plan.threads, (plan.rows, plan.head), queries
        )
        pipeline.start(s, self._fill)
        for constant in (True, False):
            plan.results.load_early(s, partial(self._place, "row", "column"), constant)
        with s.warp_loop("round", plan.rounds, 1):
            s.add(
                f"const unsigned own_key = slice * {plan.warp_keys};",
                f"const unsigned lane_key = round * {plan.keys} + own_key + lane % 4 * 2;",
                f"const unsigned keys = {pipeline.stage('round')};",
                f"const unsigned values = keys + {plan.tiles[1].size_bytes};",
            )
            self._load_masks()
            pipeline.await_round(s)
            s.add("BARRIER();")
            pipeline.refill(s, self._fill)
            self._score()
            self._weigh()
            self._sum_values()
        self._finish()

    def _source(self, number: int, row: str, column: str) -> tuple[str, str]:
        return self._place(row, column, self.kernel.inputs[number].strides), ""

    def _fill(self, number: str, stage: str) -> None:
        plan, (_, keys, values) = self.plan, self.plan.tiles
        own = Extent(f"{number} * {plan.keys}", self.all_keys, self.all_keys % plan.keys != 0)
        keys.fill(self.s, stage, plan.threads, (own, plan.head), partial(self._source, 1))
        base, extents = f"{stage} + {keys.size_bytes}", (plan.width, own)
        values.fill(self.s, base, plan.threads, extents, lambda e, key: self._source(2, key, e))

    def _load_masks(self) -> None:
        """Before the wait for the keys. Places beyond the ends read the last one."""
        plan, s = self.plan, self.s
        for n in plan.masks:
            s.add(f"{value_type(self.kernel.inputs[n].dtype)} mask{n}[{self.groups}][4];")
            with s.loop("j", self.groups), s.loop("e", 4):
                query = f"min(first_query + own_query + lane / 4 + e / 2 * 8, {plan.rows.end - 1}u)"
                key = "lane_key + j * 8 + e % 2"
                key = f"min({key}, {self.all_keys - 1}u)" if self.all_keys % plan.keys else key
                s.add(f"mask{n}[j][e] = {s.load(n, self._source(n, query, key)[0])[0]};")

    def _score(self) -> None:
        plan, s, (queries, keys, _) = self.plan, self.s, self.plan.tiles
        s.add(f"float scores[{self.groups}][4] = {{0}};")
        with s.warp_loop("step", plan.depth // plan.step):
            s.add("unsigned a[4], b[4];")
            base = str(plan.pipeline.size_bytes)
            queries.load_fragment(s, "a", base, "own_query", "step", right=False)
            with s.warp_loop("j", self.groups // 2):
                keys.load_fragment(s, "b", "keys", f"own_key + j * {SIDE}", "step", right=True)
                self._multiply("scores")
        with s.loop("j", self.groups), s.loop("e", 4):
            masks = {n: [f"mask{n}[j][e]"] for n in plan.masks}
            (score,) = evaluate(s, self.kernel.prologue, ["scores[j][e]"], masks)
            if self.all_keys % plan.keys:
                score = f"lane_key + j * 8 + e % 2 < {self.all_keys} ? {score} : {_NOTHING}"
            s.add(f"scores[j][e] = {score};")

    def _multiply(self, sums: str) -> None:
        with self.s.warp_loop("n", 2):
            self.s.add(f"MMA({self.kernel.precision}, {sums}[2 * j + n], a, b + 2 * n);")

    def _across_lanes(self, value: str, form: str) -> None:
        for distance in (1, 2):
            self.s.add(f"EXCHANGE(float, other, {value}, {distance});")
            self.s.add(f"{value} = {form.format(value, 'other')};")

    def _weigh(self) -> None:
        """A NaN among the scores passes the maximum by, and reaches the total."""
        s = self.s
        with s.warp_loop("h", 2):
            s.add("float most = maxima[h];")
            with s.loop("j", self.groups):
                s.add("most = fmax(most, fmax(scores[j][2 * h], scores[j][2 * h + 1]));")
            self._across_lanes("most", "fmax({}, {})")
            s.add(
                f"const float shift = most == {_NOTHING} ? 0.0f : most;",
                "const float scale = FAST_EXP(maxima[h] - shift);",
                "maxima[h] = most;",
                "totals[h] *= scale;",
            )
            with s.loop("j", self.groups), s.loop("e", 2):
                s.add("totals[h] += scores[j][2 * h + e] = FAST_EXP(scores[j][2 * h + e] - shift);")
            if self.plan.rounds > 1:
                with s.loop("j", self.plan.columns // 8), s.loop("e", 2):
                    s.add("sums[j][2 * h + e] *= scale;")

    def _sum_values(self) -> None:
        """The scores lie as a left fragment does, in floats if the keys come in another order."""
        plan, s, values = self.plan, self.s, self.plan.tiles[2]
        with s.warp_loop("step", plan.warp_keys // plan.step):
            if halves := values.dtype in HALVES:
                pairs = ((f"scores[2 * step + {n // 2}]", n % 2 * 2) for n in range(4))
                words = [f"to_{values.dtype}({x}[{e}], {x}[{e + 1}])" for x, e in pairs]
            else:
                words = [f"BITS_OF_FLOAT(scores[step][{e}])" for e in (0, 2, 1, 3)]
            s.add(f"unsigned a[4] = {{{', '.join(words)}}}, b[4];")
            with s.warp_loop("j", plan.columns // SIDE):
                where = "b", "values", f"j * {SIDE}", f"own_key / {plan.step} + step"
                if halves:
                    values.load_fragment(s, *where, right=True)
                else:
                    values.load_words(s, *where, True, ("lane % 4 * 2", "lane % 4 * 2 + 1"))
                self._multiply("sums")

    def _finish(self) -> None:
        """A query's maximum and total go into the padding of its row."""
        plan, s, results = self.plan, self.s, self.plan.results
        s.add("BARRIER();")
        with s.warp_loop("h", 2):
            self._across_lanes("totals[h]", "{} + {}")
            row = (
                f"slice * {results.slice_floats} + (own_query + lane / 4 + 8 * h) * {results.pitch}"
            )
            s.add(f"shared[{row} + {plan.columns} + lane % 4] = lane % 2 ? totals[h] : maxima[h];")
        with s.loop("j", plan.columns // 8):
            results.put(s, "sums[j]", "own_query", "j * 8")
        s.add("BARRIER();")
        place = partial(self._place, "row", "column")
        with results.each_piece(s, place) as first:
            own = f"(shared + i * {results.pitch} + {plan.columns} + n * {results.slice_floats})"
            s.add(f"float most = {_NOTHING}, total = 0, piece[{results.width}] = {{0}};")
            with s.loop("n", plan.slices):
                s.add(f"most = fmax(most, {own}[0]);")
            with s.loop("n", plan.slices):
                s.add(f"const float scale = FAST_EXP({own}[0] - most);")
                s.add(f"total += scale * {own}[1];")
                part = s.load_at(f"{first} + n * {results.slice_floats}", results.width, "LOCAL")
                s.add(" ".join(f"piece[{e}] += scale * {x};" for e, x in enumerate(part)))
            share = s.let("float", "1.0f / total")
            results.finish(s, place, [f"(piece[{e}] * {share})" for e in range(results.width)])
