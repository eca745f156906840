"""Causal attention on a cache, which it appends to.

for token, head: rotate its key, and store that and its value in the cache
for head, split of the keys, tile of queries (every so many for a task):
    rotate and scale the queries into scratch
    for page that they may see: scores = q @ keys
    for query: hide the later keys, and take the softmax
    for page: sums += weights @ values
if the keys are split: for query: weigh the splits' sums together

The heads that share keys and values are rows of one tile, so each page is read once for all. One
token has just one tile for each head, and the splits then give every thread a part of the cache.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING

from crosstune.arithmetic import ceil_div, round_up
from crosstune.dtypes import itemsize
from crosstune.kernel.attention import attention_fields
from crosstune.kernel.decoding import CACHE, PAGE
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.sizes import larger, smaller
from crosstune.space.cpu.microkernel import FMA
from crosstune.space.cpu.shares import divisors, largest_share, task_counts
from crosstune.space.cpu.tile import (
    Columns,
    Stream,
    Tile,
    row_choices,
    tile_primitives,
)
from crosstune.space.cpu.transcendental import exp
from crosstune.space.cpu.work import Work, overflow
from crosstune.space.scaling import Scaling
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr, Pointer

_HIDDEN = -1e30  # It is finite, so that a split in which a query sees nothing just weighs nothing.
_MOST_SPLIT_ROWS = 256  # Queries of one head, times the splits.
_APPENDED_BY_A_TASK = 16


def _most_splits(kernel: Kernel) -> int:
    tokens, _, group, _ = kernel.output.shape
    allowed = larger(_MOST_SPLIT_ROWS // (tokens * group), 1)
    return smaller(kernel.inputs[CACHE].shape[0], allowed)  # type: ignore[no-any-return]


class CausalAttention(Sketch):
    name = "causal_attention"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        if not kernel.has_cache or kernel.prologue or kernel.epilogue:
            return None
        tokens, heads, group, depth = kernel.output.shape
        most = min(_most_splits(kernel), 4 * device.threads)
        return {
            "rows": row_choices(tokens * group),
            "vectors": tuple(v for v in divisors(PAGE // device.lanes) if v <= 4),
            "value_vectors": row_choices(ceil_div(depth, device.lanes), 4),
            "unroll": (1, 2, 4),
            "pages_ahead": (0, 1, 2, 3),
            "splits": tuple(n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if n <= most),
            "tasks": task_counts(heads * max(ceil_div(tokens * group, 4), most), device),
        }

    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        fields = attention_fields(kernel)
        assert fields and fields.past is not None
        self.kernel, self.device = kernel, device
        self.scale, self.past, self.has_rope = fields.scale, fields.past, fields.has_rope
        self.tokens, self.heads, self.group, self.depth = kernel.output.shape
        self.rows, self.vectors, self.unroll = d["rows"], d["vectors"], d["unroll"]
        self.ahead, self.splits, self.tasks = d["pages_ahead"], d["splits"], d["tasks"]
        self.queries, self.cache = self.tokens * self.group, kernel.inputs[CACHE]
        self.pages, self.tiles = self.cache.shape[0], ceil_div(self.queries, self.rows)
        self.items = self.heads * self.splits * self.tiles
        self.values = Columns(1, self.depth, d["value_vectors"], device.lanes)
        self.registers = FMA.registers(self.rows, max(self.vectors, d["value_vectors"]), device)
        self.narrowest = min(self.vectors, d["value_vectors"])
        self.half_page_bytes = PAGE * self.depth * itemsize(self.cache.dtype)
        # Scratch has the queries, then each one's peak and total, and then the scores by page.
        self.peaks_at = round_up(self.rows * self.depth, 16)
        self.scores_at = self.peaks_at + round_up(2 * self.rows, 16)

    def plausible(self) -> bool:
        is_full = self.rows * self.narrowest >= min(self.queries, 4)
        return self.registers <= self.device.registers and is_full and self.tasks <= self.items

    def primitives(self) -> list[Primitive]:
        return [
            Primitive("split", (self.queries, self.rows), ("row",)),
            Primitive("split", (self.depth, self.values.width), ("column",)),
            Primitive("rfactor", (self.pages, self.splits), ("k",)),
            Primitive("parallel", (self.tasks,), ("items",)),
            Primitive("prefetch", (self.ahead,), ("weights",)),
            *tile_primitives(self.rows, self.vectors, self.unroll, self.depth, self.device.lanes),
        ]

    def _visited_pages(self) -> int:
        """Returns four times the pages that all the tiles of one head visit."""
        return self.tiles * ((4 * self.past + 2 * self.tokens) // PAGE + 4)

    def work(self) -> Work:
        visits, lanes = self.heads * self._visited_pages() / 4, self.device.lanes
        loaded = 2 * visits * PAGE * self.depth / lanes
        scores, head_bytes = (
            visits * self.rows * PAGE / lanes,
            2 * self.pages * self.half_page_bytes,
        )
        l1 = 4 * self._local_floats() + self.half_page_bytes
        return Work(
            vector_ops=loaded * (self.rows + 0.5 * (self.cache.dtype != "float32"))
            + 20 * scores
            + self.items * self.rows * (40 + self.depth / 2),
            loads=loaded * (1 + self.rows / 2 * (1 / self.vectors + lanes / self.values.width))
            + 2 * scores,
            stores=2 * scores + self.tokens * self.heads * self.depth,
            tasks=self.tasks,
            registers=self.registers,
            chains=self.rows * self.narrowest,
            loops=visits * (PAGE // (self.vectors * lanes) + self.values.panels),
            body_ops=self.rows * self.vectors * self.unroll,
            vector_fill=self.values.fill * self.queries / (self.tiles * self.rows),
            largest_task=largest_share(self.items, self.tasks),
            l1_footprint_bytes=l1,
            l2_footprint_bytes=l1 + head_bytes,
            l2_traffic_bytes=2 * visits * self.half_page_bytes,
            l3_traffic_bytes=2
            * visits
            * self.half_page_bytes
            * overflow(head_bytes, self.device.l2_bytes),
            weight_bytes=self.heads * head_bytes,
            prefetched=bool(self.ahead),
            phases=1 + (self.splits > 1) + (self.tokens > _APPENDED_BY_A_TASK),
        )

    def scaling(self) -> Scaling:
        splits = _most_splits(self.kernel)
        counts = {"splits": splits, "tasks": self.heads * self.tiles * splits}
        return Scaling(self.rows * self._visited_pages(), counts, {"rows": self.queries})

    def _local_floats(self) -> int:
        return self.scores_at + ceil_div(self.pages, self.splits) * self.rows * PAGE

    def program(self) -> Program:
        appends = smaller(ceil_div(self.tokens, _APPENDED_BY_A_TASK), 2 * self.device.threads)
        phases = [
            Phase(appends, lambda b: self._append(b, appends)),
            Phase(self.tasks, self._attend),
        ]
        is_split = smaller(self.splits - 1, 1)
        phases += [Phase(is_split, self._merge)] * bool(is_split)
        partial = is_split * self.heads * self.queries * self.splits * (self.depth + 2)
        return Program(tuple(phases), {}, self._local_floats(), partial)

    def _rotated(
        self, b: Builder, number: int, index: tuple[Expr, ...]
    ) -> Iterator[tuple[Expr, Expr, int]]:
        """Loops along one head of an input, and yields each vector's start, value and width."""
        inputs, is_rotated = self.kernel.inputs, self.has_rope and number < 2
        half = self.depth // 2 if is_rotated else self.depth

        def load(number: int, index: tuple[Expr, ...], width: int) -> Expr:
            strides = inputs[number].strides
            return b.load(b.inputs[number].at(index, strides), width, strides[-1])

        columns = Columns(1, half, 1, b.lanes)
        with b.loop(0, columns.panels) as panel:
            for _, start, (width,) in columns.variants(b, panel):
                real = load(number, (*index, start), width)
                if not is_rotated:
                    yield start, real, width
                    continue
                imaginary = load(number, (*index, start + half), width)
                for at, x, y in ((start, real, -imaginary), (start + half, imaginary, real)):
                    cos, sin = (load(CACHE + n, (index[0], at), width) for n in (1, 2))
                    yield at, b.let(b.fma(x, cos, y * sin)), width

    def _page(self, b: Builder, page: Expr, head: Expr, side: int) -> Pointer:
        """Returns one page of a head's keys, or for a `side` of 1 of its values."""
        return b.inputs[CACHE].at(((page * self.heads + head) * 2 + side,), (PAGE * self.depth,))

    def _append(self, b: Builder, tasks: int) -> None:
        with b.loop(*b.share(b.task, tasks, self.tokens)) as token, b.loop(0, self.heads) as head:
            page, slot = b.divmod(token + self.past, PAGE)
            keys, values = (self._page(b, page, head, side) for side in (0, 1))
            for at, value, width in self._rotated(b, 1, (token, head)):
                b.store(keys + at * PAGE + slot, value, width, PAGE)
            for at, value, width in self._rotated(b, 2, (token, head)):
                b.store(values + slot * self.depth + at, value, width)

    def _attend(self, b: Builder) -> None:
        rounds = b.divmod(b.index(self.items + self.tasks - 1) - b.task, self.tasks)[0]
        with b.loop(0, rounds) as n:
            head, split, tile = b.unravel(
                b.task + n * self.tasks, (self.heads, self.splits, self.tiles)
            )
            query = b.min(tile * self.rows, self.queries - self.rows)
            with b.loop(0, self.rows) as row:
                token, member = b.divmod(query + row, self.group)
                for at, value, width in self._rotated(b, 0, (token, head, member)):
                    scaled = value * b.constant(self.scale)
                    b.store(b.local + row * self.depth + at, b.let(scaled), width)
            # Tiles overlap, so the pages of a split must not depend on the tile.
            first, stop = b.share(split, self.splits, self.pages)
            seen = b.divmod(query + self.rows - 1, self.group)[0] + self.past + 1
            count = b.max(b.min(seen, stop * PAGE) - first * PAGE, 0)
            pages = b.divmod(count + PAGE - 1, PAGE)[0]
            self._scores(b, head, first, pages)
            with b.loop(0, self.rows) as row:
                visible = b.divmod(query + row, self.group)[0] + self.past + 1 - first * PAGE
                self._softmax(b, row, pages, b.max(visible, 0))
            self._sums(b, head, split, query, first, count)

    def _stream(self, b: Builder, to: Pointer, part: Expr, parts: int, steps: int) -> Stream | None:
        """One of the `parts` that pass over a page fetches its share of a later one."""
        words = self.half_page_bytes // 4
        later = b.retyped(to, "float32") + part * (words // parts)
        return Stream(later, words / parts / steps) if self.ahead else None

    def _scores(self, b: Builder, head: Expr, first: Expr, pages: Expr) -> None:
        width = self.vectors * b.lanes
        with b.loop(0, pages) as page, b.loop(0, PAGE // width) as part:
            # After the last keys come the first values.
            later = b.index(page + self.ahead)
            side = b.min(b.max(later - pages + 1, 0), 1)
            ahead = self._page(b, first + later - side * pages, head, side)
            stream = self._stream(b, ahead, part, PAGE // width, self.depth)
            tile, keys = (
                Tile(b, self.rows, [b.lanes] * self.vectors),
                self._page(b, first + page, head, 0),
            )
            strides = self.depth, 1
            tile.multiply(
                b.local, strides, keys + part * width, PAGE, self.depth, self.unroll, stream
            )
            tile.save(b.local + self.scores_at + page * (self.rows * PAGE) + part * width, PAGE)

    def _softmax(self, b: Builder, row: Expr, pages: Expr, visible: Expr) -> None:
        """Turns a query's scores into undivided weights, and stores their peak and total."""
        scores, starts = b.local + self.scores_at + row * PAGE, range(0, PAGE, b.lanes)
        with b.loop(b.min(b.divmod(visible, PAGE)[0], pages), pages) as page:
            for start in starts:
                at, kept = scores + page * (self.rows * PAGE) + start, visible - page * PAGE - start
                b.store(at, b.select(b.first_lanes(kept), b.load(at), b.constant(_HIDDEN)))
        peaks = b.register(b.constant(_HIDDEN))
        with b.loop(0, pages) as page:
            first, *others = (b.load(scores + page * (self.rows * PAGE) + at) for at in starts)
            for other in others:
                first = b.maximum(first, other)
            peaks.set(b.maximum(peaks.value, first))
        peak, total = b.across(b.let(peaks.value), b.maximum), b.register(b.constant(0.0))
        with b.loop(0, pages) as page:
            for start in starts:
                at = scores + page * (self.rows * PAGE) + start
                b.store(at, weight := exp(b, b.let(b.load(at) - peak)))
                total.set(total.value + weight)
        b.store(b.local + self.peaks_at + 2 * row, peak, 1)
        b.store(
            b.local + self.peaks_at + 2 * row + 1, b.across(b.let(total.value), operator.add), 1
        )

    def _sums(
        self, b: Builder, head: Expr, split: Expr, query: Expr, first: Expr, count: Expr
    ) -> None:
        """Sums the weighted values, into the place that the queries had in scratch."""
        whole, rest = b.divmod(count, PAGE)
        with b.loop(0, self.values.panels) as panel:
            for _, start, widths in self.values.variants(b, panel):
                tile = Tile(b, self.rows, widths)

                def multiply(
                    page: Expr, key: Expr, keys: int, tile: Tile = tile, start: Expr = start
                ) -> None:
                    weights = b.local + self.scores_at + page * (self.rows * PAGE) + key
                    values = self._page(b, first + page, head, 1) + key * self.depth + start
                    later = self._page(b, first + page + self.ahead, head, 1)
                    parts = self.values.panels
                    stream = self._stream(b, later, panel, parts, PAGE) if keys > 1 else None
                    unroll = min(self.unroll, keys)
                    tile.multiply(
                        weights, (PAGE, 1), values, self.depth, keys, unroll, stream, False
                    )

                with b.loop(0, whole) as page:
                    multiply(page, 0, PAGE)
                with b.loop(0, rest) as key:
                    multiply(whole, key, 1)
                for row, column, width, value in tile.cells():
                    b.store(b.local + start + (row * self.depth + column), value, width)
        with b.loop(0, self.rows) as row:
            sums, peak = b.local + row * self.depth, b.local + self.peaks_at + 2 * row
            for is_whole in b.branches(b.index(self.splits) < 2):
                if is_whole:
                    self._store(b, head, query + row, sums, b.load(peak + 1, stride=0))
                    continue
                to = self._partial(b, head, query + row) + split * (self.depth + 2)
                b.store(to + self.depth, b.load(peak, 2), 2)
                for at, width in self._vectors(b):
                    b.store(to + at, b.load(sums + at, width), width)

    def _vectors(self, b: Builder) -> Iterator[tuple[int, int]]:
        return ((at, min(b.lanes, self.depth - at)) for at in range(0, self.depth, b.lanes))

    def _partial(self, b: Builder, head: Expr, query: Expr) -> Pointer:
        """Returns where each split stores a query's sums, its peak and its total."""
        return b.shared.at((head * self.queries + query,), (self.splits * (self.depth + 2),))

    def _store(self, b: Builder, head: Expr, query: Expr, sums: Pointer, total: Expr) -> None:
        (token, member), strides = b.divmod(query, self.group), self.kernel.output.strides
        to, scale = b.output.at((token, head, member, 0), strides), b.let(b.constant(1.0) / total)
        for at, width in self._vectors(b):
            value = b.let(b.load(sums + at, width) * scale)
            b.store(to + at * strides[-1], value, width, strides[-1])

    def _merge(self, b: Builder) -> None:
        with b.loop(0, self.heads) as head, b.loop(0, self.queries) as query:
            first = self._partial(b, head, query)
            peak, total = b.register(b.constant(_HIDDEN)), b.register(b.constant(0.0))
            with b.loop(0, self.splits) as split:
                split_peak = b.load(first + split * (self.depth + 2) + self.depth, stride=0)
                peak.set(b.maximum(peak.value, split_peak))
            for at, width in self._vectors(b):
                b.store(b.local + at, b.constant(0.0), width)
            with b.loop(0, self.splits) as split:
                sums = first + split * (self.depth + 2)
                weight = exp(b, b.let(b.load(sums + self.depth, stride=0) - peak.value))
                total.set(b.fma(weight, b.load(sums + self.depth + 1, stride=0), total.value))
                for at, width in self._vectors(b):
                    more = b.fma(weight, b.load(sums + at, width), b.load(b.local + at, width))
                    b.store(b.local + at, b.let(more), width)
            self._store(b, head, query, b.local, total.value)
