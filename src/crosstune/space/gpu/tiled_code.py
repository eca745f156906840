"""The code of the `tiled` sketch.

A stage of shared memory holds the left tile by rows and then the right tile by depth. A thread's
rows, and its vectors of columns, are interleaved with those of the other threads.
"""

from __future__ import annotations

from functools import partial

from crosstune.arithmetic import ceil_div
from crosstune.space.gpu.elementwise import finish
from crosstune.space.gpu.splits import store_partial, total
from crosstune.space.gpu.tiling import BlockTiling
from crosstune.space.gpu.writer import CodeWriter, all_of, unravel


def multiply(t: BlockTiling, s: CodeWriter) -> None:
    split, batch, column_tile, row_tile = unravel("block", t.grid)
    # A vector load takes half the time if the lanes that share an address are neighbours.
    pair = 2 if t.row_threads % 2 == 0 else 1
    layout = t.slices, t.row_threads // pair, t.column_threads, pair
    part, high, across, low = unravel("thread", layout)
    s.add(
        f"const unsigned split = {split}, batch = {batch};",
        f"const unsigned first_row = {row_tile} * {t.rows};",
        f"const unsigned first_column = {column_tile} * {t.columns};",
        f"const unsigned slice = {part}, down = {high} * {pair} + {low}, across = {across};",
        f"float sums[{t.thread_rows}][{t.thread_columns}] = {{0}};",
        "unsigned filling = 0, reading = 0;",
    )
    ahead = t.stages - 1
    s.add("#pragma unroll 1")
    with s.scope(f"for (unsigned round = 0; round < {t.rounds + ahead}; ++round)"):
        s.add(f"AWAIT_COPIES({ahead - 1});", "BARRIER();")
        with s.when(f"round < {t.rounds}"):
            s.add(f"const unsigned first_k = (split * {t.rounds} + round) * {t.depth};")
            _copy_left(t, s)
            _copy_right(t, s)
            s.add(_advance(t, "filling"))
        s.add("CLOSE_GROUP();")
        with s.when(f"round >= {ahead}"):
            _accumulate(t, s)
            s.add(_advance(t, "reading"))
    s.add("BARRIER();")
    _sum_slices(t, s)


def _advance(t: BlockTiling, stage: str) -> str:
    last = (t.buffers - 1) * t.stage_floats
    return f"{stage} = {stage} == {last} ? 0 : {stage} + {t.stage_floats};"


def _piece(t: BlockTiling, s: CodeWriter, side: int) -> tuple[str, str, str]:
    """For a thread's copy `c`: its place across the depth and along it, and whether it has one."""
    width, extent = t.widths[side], (t.rows, t.columns)[side]
    along_depth = t.product.along_depth[side] if width == 1 else side == 0
    outer, inner = (extent, t.depth) if along_depth else (t.depth, extent)
    across = inner // width
    if t.threads % across == 0:  # Spelt out, so that the compiler sees what all copies share.
        slow, fast = f"thread / {across} + c * {t.threads // across}", f"thread % {across}"
    else:
        slow, fast = (f"(thread + c * {t.threads}) {op} {across}" for op in "/%")
    slow, fast = s.let("unsigned", slow), s.let("unsigned", f"{fast} * {width}")
    exists = all_of(outer * across % t.threads != 0 and f"{slow} < {outer}")
    return (slow, fast, exists) if along_depth else (fast, slow, exists)


def _within(t: BlockTiling, name: str) -> str | bool:
    """The test that an index lies inside the product, if a tile can reach past it."""
    p = t.product
    extent, tile = {
        "row": (p.rows, t.rows),
        "column": (p.columns, t.columns),
        "k": (p.depth, t.depth * t.rounds * t.splits),
    }[name]
    return extent % tile != 0 and f"{name} < {extent}"


def _copy_left(t: BlockTiling, s: CodeWriter) -> None:
    with s.loop("c", t.copies[0]):
        i, j, exists = _piece(t, s, 0)
        s.add(f"const unsigned row = first_row + {i}, k = first_k + {j};")
        at, unpadded = t.product.left(s, "batch", "row", "k")
        valid = s.let("bool", all_of(_within(t, "row"), _within(t, "k"), unpadded))
        to = f"shared + filling + {i} * {t.left_pitch} + {j}"
        _copy(t, s, 0, exists, to, at, valid)


def _copy_right(t: BlockTiling, s: CodeWriter) -> None:
    with s.loop("c", t.copies[1]):
        i, j, exists = _piece(t, s, 1)
        s.add(f"const unsigned column = first_column + {i}, k = first_k + {j};")
        at = t.product.right("batch", "k", "column")
        valid = s.let("bool", all_of(_within(t, "column"), _within(t, "k")))
        to = f"shared + filling + {t.rows * t.left_pitch} + {j} * {t.columns} + {i}"
        _copy(t, s, 1, exists, to, at, valid)


def _copy(
    t: BlockTiling, s: CodeWriter, side: int, exists: str, to: str, at: str, valid: str
) -> None:
    with s.when(exists):
        if t.kernel.inputs[side].dtype == "float32":
            s.add(f"copy{t.widths[side]}({to}, in{side} + ({valid} ? {at} : 0), {valid});")
        else:
            values = s.load(side, f"({valid} ? {at} : 0)", t.widths[side])
            s.store_at(to, [f"{valid} ? {x} : 0.0f" for x in values], "LOCAL")


def _accumulate(t: BlockTiling, s: CodeWriter) -> None:
    lanes = min(t.thread_columns, 4)
    s.add(
        "const LOCAL float *stage = shared + reading;",
        f"const LOCAL float *left = stage + down * {t.left_pitch};",
        f"const LOCAL float *right = stage + {t.rows * t.left_pitch} + across * {lanes};",
    )
    with s.loop("step", t.slice_depth // 4, t.unroll // 4):
        s.add(f"const unsigned k = (step * {t.slices} + slice) * 4;")
        rows = (f"left + {i * t.row_threads * t.left_pitch} + k" for i in range(t.thread_rows))
        a = [s.load_at(row, 4, "LOCAL") for row in rows]
        for k in range(4):
            starts = range(k * t.columns, (k + 1) * t.columns, lanes * t.column_threads)
            vectors = (s.load_at(f"right + k * {t.columns} + {n}", lanes, "LOCAL") for n in starts)
            b = [value for vector in vectors for value in vector]
            for i, row in enumerate(a):
                s.add(" ".join(f"sums[{i}][{j}] += {row[k]} * {x};" for j, x in enumerate(b)))


def _sum_slices(t: BlockTiling, s: CodeWriter) -> None:
    """Going through shared memory also lets adjacent threads store adjacent results."""
    p, lanes, width = t.product, min(t.thread_columns, 4), t.result_width
    s.add(
        f"LOCAL float *own = shared + (slice * {t.rows} + down) * {t.sum_pitch} + across * {lanes};"
    )
    for i in range(t.thread_rows):
        for j in range(0, t.thread_columns, lanes):
            shift = i * t.row_threads * t.sum_pitch + j * t.column_threads
            s.store_at(f"own + {shift}", [f"sums[{i}][{j + n}]" for n in range(lanes)], "LOCAL")
    s.add("BARRIER();")
    pieces = t.rows * t.columns // width
    with s.loop("c", ceil_div(pieces, t.threads), 4):
        s.add(
            f"const unsigned piece = thread + c * {t.threads};",
            f"const unsigned i = piece / {t.columns // width};",
            f"const unsigned j = piece % {t.columns // width} * {width};",
            "const unsigned row = first_row + i, column = first_column + j;",
        )
        exists = pieces % t.threads != 0 and f"piece < {pieces}"
        with s.when(exists, _within(t, "row"), _within(t, "column")):
            first, apart = f"shared + i * {t.sum_pitch} + j", t.rows * t.sum_pitch
            totals = total(s, first, apart, t.slices, width, "LOCAL")
            if t.splits == 1:
                finish(s, totals, partial(p.result, "batch", "row", "column"))
            else:
                store_partial(s, p, totals)
