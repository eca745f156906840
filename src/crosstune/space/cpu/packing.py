"""Weights in the order in which a program reads them, packed ahead of time or as it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from crosstune.arrays import Array
from crosstune.kernel.dots import FLOAT, Dot
from crosstune.sizes import largest
from crosstune.space.cpu.tile import Columns

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr, Pointer


@dataclass(frozen=True)
class PanelPacking:
    """[taps, depth, columns] becomes [share of panels][depth block][panel][tap][k][column].

    `depth` and k count words, and each tap is filled up with zeros to that depth. A microkernel may
    want several `packed_words` of one column side by side, which are then one k.
    """

    columns: Columns
    taps: int
    depth: int
    blocks: int = 1
    shares: int = 1
    packed_words: int = 1

    @property
    def floats(self) -> int:
        return self.columns.panels * self.columns.width * self.taps * self.depth

    def __call__(self, weight: Array) -> Array:
        columns, panels = self.columns, self.columns.panels
        words = _as_words(weight.reshape(self.taps, -1, columns.groups * columns.count), self.depth)
        grouped = words.reshape(self.taps, self.depth, columns.groups, columns.count)
        if padding := -columns.count % columns.width:
            grouped = np.pad(grouped, ((0, 0), (0, 0), (0, 0), (0, padding)))
        shape = self.taps, self.blocks, -1, self.packed_words, panels, columns.width
        blocked = grouped.reshape(shape).transpose(1, 4, 0, 2, 5, 3)
        packed = np.empty((panels, self.floats // panels), np.uint32)
        for share in range(self.shares):
            part = slice(share * panels // self.shares, (share + 1) * panels // self.shares)
            packed[part].reshape(blocked[:, part].shape)[...] = blocked[:, part]
        return packed.reshape(-1).view(np.float32)


def _as_words(weight: Array, count: int) -> Array:
    """Joins the depth of [taps, depth, columns] into `count` words, filled up with zeros."""
    (taps, depth, columns), members = weight.shape, 4 // weight.itemsize
    if (members, depth) == (1, count):
        return weight.view(np.uint32)
    words = np.zeros((taps, count, columns, members), weight.dtype)
    for member in range(members):
        elements = weight[:, member::members]
        words[:, : elements.shape[1], :, member] = elements
    return words.view(np.uint32)[..., 0]


def stage_panel(
    b: Builder,
    to: Pointer,
    to_stride: int,
    source: Pointer,
    strides: Sequence[int],
    depth: int,
    widths: Sequence[int],
    dot: Dot = FLOAT,
) -> None:
    """Copies `depth` rows of a panel into scratch, as words. `strides` step a row and a column."""
    (row_stride, column_stride), lanes = strides, b.lanes
    (words, rest), word_stride = divmod(depth, dot.depth), dot.depth * row_stride
    turned = words // lanes if row_stride == 1 and column_stride > 1 else 0

    def load(at: Pointer, count: int, stride: int, members: int = dot.depth) -> Expr:
        if dot is FLOAT:
            return b.load(at, count, stride)
        return b.load_words(at, members, row_stride, count, stride)

    # Vectors of equal width share a loop: a transpose is a lot of code.
    whole = len(widths) - (not isinstance(widths[-1], int) or widths[-1] < lanes)
    for first, stop in ((whole, len(widths)), (0, whole)):
        if first == stop:
            continue
        with b.loop(first, stop) as v:
            width = widths[first]
            vector, vector_to = source + v * (lanes * column_stride), to + v * lanes
            if turned:
                with b.loop(0, turned) as block:
                    corner = vector + block * (lanes * word_stride)
                    starts = (corner + b.min(i, width - 1) * column_stride for i in range(lanes))
                    rows = [load(start, lanes, word_stride) for start in starts]
                    corner_to = vector_to + block * (lanes * to_stride)
                    for k, row in enumerate(_transpose(b, rows)):
                        b.store(corner_to + k * to_stride, row)
            if largest(words - turned * lanes):
                with b.loop(turned * lanes, words) as k:
                    value = load(vector + k * word_stride, width, column_stride)
                    b.store(vector_to + k * to_stride, value)
            for members in b.cases(rest, range(1, dot.depth)):
                value = load(vector + words * word_stride, width, column_stride, members)
                b.store(vector_to + words * to_stride, value)


def _transpose(b: Builder, rows: list[Expr]) -> list[Expr]:
    """Swaps ever smaller off-diagonal blocks of a square of vectors."""
    lanes = b.lanes
    half = lanes // 2
    while half:
        low = [lanes + i - half if i & half else i for i in range(lanes)]
        high = [lanes + i if i & half else i + half for i in range(lanes)]
        rows = [
            b.shuffle([rows[i & ~half], rows[i | half]], high if i & half else low)
            for i in range(lanes)
        ]
        half //= 2
    return rows
