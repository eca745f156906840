"""The register tile that every matrix product is made of, and its panels of columns."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

from crosstune.arithmetic import ceil_div
from crosstune.kernel.dots import FLOAT, Dot
from crosstune.records.types import Device, Primitive
from crosstune.sizes import is_variable, largest
from crosstune.space.cpu.dot_code import accumulate, spread
from crosstune.space.cpu.long_sums import LONGEST_PLAIN_SUM, sum_in_blocks
from crosstune.space.cpu.shares import task_counts
from crosstune.space.sketch import Choices

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr, Pointer

LINE_FLOATS = 16
_MOST_ROWS = 16
_MOST_VECTORS = 8


def row_choices(extent: int, most: int = _MOST_ROWS) -> tuple[int, ...]:
    """Tile heights up to `most`: for each count of tiles, the height that wastes least."""
    heights = range(1, min(extent, most) + 1)
    return tuple(sorted({ceil_div(extent, ceil_div(extent, height)) for height in heights}))


def tile_choices(rows: int, columns: int, device: Device) -> Choices:
    return {
        "rows": row_choices(rows),
        "vectors": row_choices(ceil_div(columns, device.lanes), _MOST_VECTORS),
        "unroll": (1, 2, 3, 4),
    }


def tile_registers(rows: int, vectors: int, device: Device, dot: Dot = FLOAT) -> int:
    """Accumulators, the shorter side of the outer product, and a few to work in."""
    working = 2 if device.isa == "x86-64-v2" else 1
    return rows * vectors + dot.parts * (min(rows, vectors) + working) + dot.spare


def tile_is_plausible(
    rows: int, vectors: int, height: int, width: int, device: Device, dot: Dot = FLOAT
) -> bool:
    """It fits the registers, and is not tiny unless the `height` x `width` result is."""
    fullest = min(device.registers // 4, height * ceil_div(width, device.lanes) // 2, 6)
    fits = tile_registers(rows, vectors, device, dot) <= device.registers
    return fits and rows * vectors >= fullest


def tile_primitives(
    rows: int, vectors: int, unroll: int, depth: int, lanes: int
) -> list[Primitive]:
    return [
        Primitive("split", (depth, unroll), ("k",)),
        Primitive("cache_write", (rows, vectors), ("registers",)),
        Primitive("unroll", (unroll, rows, vectors), ("k", "row", "vector")),
        Primitive("vectorize", (lanes,), ("column",)),
    ]


class Panel(NamedTuple):
    group: Expr
    start: Expr  # Its first column, counted through all groups.
    widths: tuple[int, ...]  # The lanes in use in each of its vectors.


@dataclass(frozen=True)
class Columns:
    """Output columns cut into panels of whole vectors. A group's last panel may be narrower."""

    groups: int
    count: int  # In each group.
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def panels(self) -> int:
        return self.groups * ceil_div(self.count, self.width)

    @property
    def total_vectors(self) -> int:
        return self.groups * ceil_div(self.count, self.lanes)

    @property
    def fill(self) -> float:
        return self.groups * self.count / (self.total_vectors * self.lanes)

    def variants(self, b: Builder, panel: Expr, singly: bool = False) -> Iterator[Panel]:
        """Yields once for whole panels and once for the narrow one, each under its condition.

        If the count varies, the narrow one has code for each number of vectors. Or, `singly`, it
        is a loop over panels of one vector.
        """
        whole, rest = divmod(self.count, self.width)
        if is_variable(self.count) and rest:
            yield from self._varying_variants(b, b.let(panel * self.width), singly)
            return
        group, within = b.unravel(panel, (self.groups, self.panels // self.groups))
        start = b.let(group * self.count + within * self.width)
        for is_whole in b.branches(within < whole if whole and rest else not rest):
            columns = self.width if is_whole else rest
            widths = (min(self.lanes, columns - at) for at in range(0, columns, self.lanes))
            yield Panel(group, start, tuple(widths))

    def _varying_variants(self, b: Builder, start: Expr, singly: bool) -> Iterator[Panel]:
        lanes, left = self.lanes, b.let(b.index(b.min(self.count - start, self.width)))
        full = b.divmod(left - 1, lanes)[0]  # The vectors before the last.

        def last(before: Expr) -> Expr:
            return b.min(left - before * lanes, lanes) if self.count % lanes else lanes

        if not singly:
            for n in b.cases(full, range(min(self.vectors, ceil_div(largest(self.count), lanes)))):
                yield Panel(0, start, (*[lanes] * n, last(n)))
            return
        for is_whole in b.branches(largest(self.count) >= self.width and left >= self.width):
            if is_whole:
                yield Panel(0, start, (lanes,) * self.vectors)
            else:
                with b.loop(0, full + 1) as v:
                    yield Panel(0, b.let(start + v * lanes), (last(v),))


def panel_task_counts(
    groups: int, count: int, widths: Sequence[int], device: Device
) -> tuple[int, ...]:
    """Ways to share out the panels, for any of these `widths` in vectors."""
    panels = {Columns(groups, count, vectors, device.lanes).panels for vectors in widths}
    return tuple(sorted({tasks for total in panels for tasks in task_counts(total, device)}))


class Stream(NamedTuple):
    """Memory to prefetch while multiplying, at `rate` floats for each step of the depth."""

    pointer: Pointer
    rate: float

    def after(self, count: Expr, steps: int) -> Stream:
        """The stream once `count` products of `steps` steps have passed."""
        return Stream(self.pointer + count * math.ceil(self.rate * steps), self.rate)


def weight_stream(weights: Pointer, width: int, depth: int, tile: Expr, tiles: int) -> Stream:
    """Spreads the fetching of a `depth` x `width` panel over the `tiles` that precede its use.

    Otherwise a panel's first tile waits for memory, and memory idles during all the others.
    """
    return Stream(weights, width / tiles).after(tile, depth)


class Tile:
    """`rows` x `len(widths)` accumulators.

    for k (unrolled): for row, vector (unrolled): acc[row][vector] += a[row, k] * w[k, vector]

    Each k is one word of the depth, and `dot` says how two words are multiplied.
    """

    def __init__(self, b: Builder, rows: int, widths: Sequence[int], dot: Dot = FLOAT) -> None:
        self._b, self.rows, self.widths, self._dot = b, rows, widths, dot
        zero = b.constant(0.0 if dot.sums == "float32" else 0, dot.sums)
        self._acc = [[b.register(zero) for _ in widths] for _ in range(rows)]

    def multiply(
        self,
        a: Pointer,
        a_strides: Sequence[int],
        w: Pointer,
        w_stride: int,
        depth: int,
        unroll: int,
        stream: Stream | None = None,
        padded: bool = True,
    ) -> None:
        """`a_strides` step a row and a k. Whole vectors of `w` may be read if it is `padded`.

        `w` points to words. `a` points to elements or to words, and `depth` counts the same.
        """
        members = 1 if a.dtype == "float32" else self._dot.depth

        def add(first: Expr, count: int) -> None:
            word = self._b.divmod(first, members)[0]
            factors = a + first * a_strides[1], a_strides, w + word * w_stride, w_stride
            self._add_products(*factors, count, unroll, stream, padded)

        if self._dot.sums == "float32" and largest(depth) > LONGEST_PLAIN_SUM:
            sum_in_blocks(self._b, list(itertools.chain(*self._acc)), depth, add)
        else:
            self._add_products(a, a_strides, w, w_stride, depth, unroll, stream, padded)

    def _add_products(
        self,
        a: Pointer,
        a_strides: Sequence[int],
        w: Pointer,
        w_stride: int,
        depth: int,
        unroll: int,
        stream: Stream | None,
        padded: bool,
    ) -> None:
        b, dot, (row_stride, k_stride) = self._b, self._dot, a_strides
        shape = self.rows, len(self.widths), depth, unroll
        if b.outlined(shape, a, a_strides, w, w_stride):
            return
        counts = [b.lanes if padded else width for width in self.widths]
        members = 1 if a.dtype == "float32" else dot.depth
        (words, rest), word_stride = divmod(depth, members), members * k_stride

        def step(a: Pointer, w: Pointer, members: int = members) -> None:
            """Holds the shorter side in registers, and loads the other one value at a time."""

            @cache
            def scalar(row: int) -> list[Expr]:
                at = a + row * row_stride
                word = b.load(at, stride=0) if dot is FLOAT else b.load_words(at, members, k_stride)
                return spread(b, dot, word, dot.left)

            vector = cache(lambda v: spread(b, dot, b.load(w + v * b.lanes, counts[v]), "int8"))
            cells = list(itertools.product(range(self.rows), range(len(counts))))
            for row, v in cells if self.rows >= len(counts) else sorted(cells, key=itemgetter(1)):
                acc = self._acc[row][v]
                acc.set(accumulate(b, dot, acc.value, scalar(row), vector(v)))

        passes = words // unroll
        if passes:
            with b.loop(0, passes) as i:
                a_pass, w_pass = a + i * (unroll * word_stride), w + i * (unroll * w_stride)
                if stream:
                    ahead = stream.after(i, unroll).pointer
                    for line in range(0, math.ceil(stream.rate * unroll), LINE_FLOATS):
                        b.prefetch(ahead + line, level=2)
                for k in range(unroll):
                    step(a_pass + k * word_stride, w_pass + k * w_stride)
        if not is_variable(words):
            for k in range(passes * unroll, words):
                step(a + k * word_stride, w + k * w_stride)
        elif words % unroll:
            with b.loop(passes * unroll, words) as k:
                step(a + k * word_stride, w + k * w_stride)
        for held in b.cases(rest, range(1, members)):
            step(a + words * word_stride, w + words * w_stride, held)

    def cells(self) -> Iterator[tuple[int, int, int, Expr]]:
        """Each accumulator's row, first column, lanes in use and value."""
        for row, accumulators in enumerate(self._acc):
            for v, (acc, width) in enumerate(zip(accumulators, self.widths, strict=True)):
                yield row, v * self._b.lanes, width, acc.value

    def save(self, to: Pointer, row_stride: int) -> None:
        for row, column, _, value in self.cells():
            self._b.store(to + (row * row_stride + column), self._b.reinterpret(value, "float32"))

    def _saved(self, at: Pointer) -> Expr:
        return self._b.reinterpret(self._b.load(at), self._dot.sums)

    def restore(self, source: Pointer, row_stride: int) -> None:
        for row, accumulators in enumerate(self._acc):
            for v, acc in enumerate(accumulators):
                acc.set(self._saved(source + (row * row_stride + v * self._b.lanes)))

    def finish(
        self, store: Callable[[Expr, tuple[Expr, int], int], None], ops: int, spare: Pointer
    ) -> None:
        """Hands over each vector with its row, column and width.

        A `store` of many `ops` would spill the tile anyway and swell the code, so then the tile
        goes to `spare` first and the rows are a loop.
        """
        b = self._b
        if ops < 12:
            for row, column, width, value in self.cells():
                store(value, (row, column), width)
            return
        stride = len(self.widths) * b.lanes
        self.save(spare, stride)
        with b.loop(0, self.rows) as i:
            for v, width in enumerate(self.widths):
                store(self._saved(spare + i * stride + v * b.lanes), (i, v * b.lanes), width)
