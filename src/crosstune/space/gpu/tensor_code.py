"""The code of the tensor-core sketches.

A stage of shared memory holds the left tile and then the right one. A warp's fragments of rows are
interleaved with those of the other warps, so that four adjacent warps have 64 adjacent rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from crosstune.arithmetic import ceil_div
from crosstune.space.gpu.shared_tile import SIDE, Extent
from crosstune.space.gpu.splits import store_partial, total
from crosstune.space.gpu.tensor_tiling import TensorTiling
from crosstune.space.gpu.writer import CodeWriter, unravel

_CACHE_LINE_BYTES = 128
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}


def multiply(t: TensorTiling, s: CodeWriter) -> None:
    split, batch, column_tile, row_tile = unravel("block", t.grid)
    part, across, down = unravel("warp", (t.slices, t.column_warps, t.row_warps))
    s.add(
        f"const unsigned split = {split}, batch = {batch};",
        f"const unsigned first_row = {row_tile} * {t.rows};",
        f"const unsigned first_column = {column_tile} * {t.columns};",
        "const unsigned warp = WARP_NUMBER(), lane = thread % 32;",
        f"const unsigned slice = {part}, down = {down}, across = {across};",
        f"float sums[{t.fragments[0]}][{2 * t.fragments[1]}][4] = {{0}};",
    )
    pipeline, place = t.pipeline, partial(t.product.result, "batch", "row", "column")
    weights = [side for side in range(2) if t.kernel.inputs[side].constant]
    t.results.declare(s)
    pipeline.start(s, partial(_fill, t, s, weights), closes=False)
    t.results.load_early(s, place, constant=True)
    if t.prefetches:
        _prefetch(t, s)
    s.await_inputs()
    pipeline.start(s, partial(_fill, t, s, [side for side in range(2) if side not in weights]))
    t.results.load_early(s, place, constant=False)

    refill = partial(pipeline.refill, s, partial(_fill, t, s, (0, 1)))
    with s.warp_loop("round", t.rounds, 1):
        pipeline.await_round(s)
        s.add(f"const unsigned left = {pipeline.stage('round')};")
        s.add(f"const unsigned right = left + {t.tiles[0].size_bytes};")
        if t.by_warpgroup:
            s.add("SHOW_COPIES();", "BARRIER();")
            _accumulate_by_warpgroup(t, s)
            refill()
            s.add("AWAIT_PRODUCTS(1);")
        else:
            s.add("BARRIER();")
            refill()
            _accumulate(t, s)
    if t.by_warpgroup:
        s.add("AWAIT_PRODUCTS(0);")
        with s.loop("i", t.fragments[0]), s.loop("j", 2 * t.fragments[1]), s.loop("e", 4):
            s.add("PIN(sums[i][j][e]);")

    s.add("BARRIER();")
    with s.loop("i", t.fragments[0]), s.loop("j", 2 * t.fragments[1]):
        t.results.put(s, "sums[i][j]", _row(t, "i"), f"across * {t.warp_columns} + j * 8")
    s.add("BARRIER();")
    with t.results.each_piece(s, place) as first:
        totals = total(s, first, t.results.slice_floats, t.slices, t.results.width, "LOCAL")
        if t.splits == 1:
            t.results.finish(s, place, totals)
        else:
            store_partial(s, t.product, totals)


def _row(t: TensorTiling, fragment: str, warp: str = "down") -> str:
    return f"({fragment} * {t.row_warps} + {warp}) * {SIDE}"


def _fill(t: TensorTiling, s: CodeWriter, sides: Sequence[int], number: str, stage: str) -> None:
    p = t.product
    first_k = s.let("unsigned", f"(split * {t.rounds} + {number}) * {t.depth}", "first_k")
    depth = Extent(first_k, p.depth, p.depth < t.splits * t.rounds * t.depth)
    sources = partial(p.left, s, "batch"), lambda column, k: (p.right("batch", k, column), "")
    for side in sides:
        base = f"{stage} + {side * t.tiles[0].size_bytes}"
        t.tiles[side].fill(s, base, t.threads, (t.extents[side], depth), sources[side])


def _prefetch(t: TensorTiling, s: CodeWriter) -> None:
    """Brings the weights of the later rounds into L2. The blocks that need them share the work."""
    p, sharers = t.product, t.grid[3]
    apart = _CACHE_LINE_BYTES // t.tiles[1].item_bytes
    lines = ceil_div((t.rounds - t.pipeline.ahead) * t.depth, apart)
    with s.loop("c", ceil_div(lines * t.columns, t.threads * sharers), 1):
        s.add(
            f"const unsigned line = (c * {sharers} + block % {sharers}) * {t.threads} + thread;",
            f"const unsigned column = first_column + line % {t.columns};",
            f"const unsigned k = (split * {t.rounds} + {t.pipeline.ahead}) * {t.depth}"
            f" + line / {t.columns} * {apart};",
        )
        with s.when(f"line < {lines * t.columns}", f"column < {p.columns}", f"k < {p.depth}"):
            s.add(f"PREFETCH(in1 + ({p.right('batch', 'k', 'column')}));")


def _accumulate(t: TensorTiling, s: CodeWriter) -> None:
    rows, columns = t.fragments
    with s.warp_loop("step", t.steps):
        step = f"slice * {t.steps} + step"
        s.add(f"unsigned a[{rows}][4], b[{columns}][4];")
        with s.warp_loop("i", rows):
            t.tiles[0].load_fragment(s, "a[i]", "left", _row(t, "i"), step, right=False)
        with s.warp_loop("j", columns):
            column = f"across * {t.warp_columns} + j * {SIDE}"
            t.tiles[1].load_fragment(s, "b[j]", "right", column, step, right=True)
        with s.warp_loop("j", 2 * columns), s.warp_loop("i", rows):
            s.add(f"MMA({t.kernel.precision}, sums[i][j], a[i], b[j / 2] + j % 2 * 2);")


def _accumulate_by_warpgroup(t: TensorTiling, s: CodeWriter) -> None:
    count = t.warp_columns // 2
    numbers = ", ".join(f"%{n}" for n in range(count))
    operands = f'"{{{numbers}}}, %{count}, %{count + 1}"'
    sums = ", ".join(f'"+f"(sums[i][{n // 4}][{n % 4}])' for n in range(count))
    s.add("OPEN_PRODUCTS();")
    with s.loop("step", t.steps), s.loop("i", t.fragments[0]):
        step = f"slice * {t.steps} + step"
        a = t.tiles[0].descriptor("left", _row(t, "i", "down / 4 * 4"), step)
        b = t.tiles[1].descriptor("right", f"across * {t.warp_columns}", step)
        shape = f"{_PTX_TYPES[t.kernel.precision]}, {t.warp_columns}"
        s.add(f"WARPGROUP_MMA({shape}, sums[i][0], {a}, {b}, {operands}, {sums});")
    s.add("CLOSE_PRODUCTS();")
