"""A product's depth, split among blocks. Each stores its sums, and a second phase adds them up."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from crosstune.arithmetic import ceil_div
from crosstune.records.types import Device
from crosstune.space.gpu.elementwise import finish
from crosstune.space.gpu.product import MatrixProduct
from crosstune.space.gpu.writer import CodeWriter, unravel
from crosstune.space.sketch import Phase, Program

_MOST_PARTIALS = 1 << 23
_THREADS = 128


def splits_fit(p: MatrixProduct, splits: int, split_depth: int) -> bool:
    """Whether every split has work, and their sums take little memory."""
    return splits == 1 or (
        (splits - 1) * split_depth < p.depth and splits * p.outputs <= _MOST_PARTIALS
    )


def summing_cycles(p: MatrixProduct, splits: int, device: Device) -> float:
    return (splits > 1) * (900 + 20 * splits + splits * p.outputs / (7 * device.cores))


def with_splits(main: Phase, p: MatrixProduct, splits: int) -> Program:
    if splits == 1:
        return Program((main,))
    width = 1 if p.columns % 4 else 4
    blocks = ceil_div(p.outputs // width, _THREADS)
    summing = Phase(blocks, partial(_sum_splits, p, splits, width), _THREADS)
    return Program((main, summing), shared_floats=splits * p.outputs)


def store_partial(s: CodeWriter, p: MatrixProduct, sums: Sequence[str]) -> None:
    """At the code's `split`, `batch`, `row` and `column`."""
    at = f"((split * {p.batches} + batch) * {p.rows} + row) * {p.columns} + column"
    s.store_at(f"scratch + {at}", sums)


def total(s: CodeWriter, first: str, apart: int, count: int, width: int, space: str) -> list[str]:
    parts = [s.load_at(f"{first} + {n * apart}", width, space) for n in range(count)]
    return [s.let("float", " + ".join(lane)) for lane in zip(*parts, strict=True)]


def _sum_splits(p: MatrixProduct, splits: int, width: int, s: CodeWriter) -> None:
    batch, row, column = unravel("at", (p.batches, p.rows, p.columns))
    s.add(f"const unsigned at = (block * {_THREADS} + thread) * {width};")
    with s.when(f"at < {p.outputs}"):
        s.add(f"const unsigned batch = {batch}, row = {row}, column = {column};")
        totals = total(s, "scratch + at", p.outputs, splits, width, "GLOBAL")
        finish(s, totals, partial(p.result, "batch", "row", "column"))
