"""Weights in the order in which a program reads them, packed ahead of time or as it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from crosstune.arrays import Array
from crosstune.space.cpu.tile import Columns

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr, Pointer


@dataclass(frozen=True)
class PanelPacking:
    """[taps, depth, columns] becomes [share of panels][depth block][panel][tap][k][column]."""

    columns: Columns
    taps: int
    depth: int
    blocks: int = 1
    shares: int = 1

    @property
    def floats(self) -> int:
        return self.columns.panels * self.columns.width * self.taps * self.depth

    def __call__(self, weight: Array) -> Array:
        columns, panels = self.columns, self.columns.panels
        grouped = weight.reshape(self.taps, self.depth, columns.groups, columns.count)
        if padding := -columns.count % columns.width:
            grouped = np.pad(grouped, ((0, 0), (0, 0), (0, 0), (0, padding)))
        blocked = grouped.reshape(self.taps, self.blocks, -1, panels, columns.width)
        blocked = blocked.transpose(1, 3, 0, 2, 4)
        packed = np.empty((panels, self.floats // panels), np.float32)
        for share in range(self.shares):
            part = slice(share * panels // self.shares, (share + 1) * panels // self.shares)
            packed[part].reshape(blocked[:, part].shape)[...] = blocked[:, part]
        return packed.reshape(-1)


def stage_panel(
    b: Builder,
    to: Pointer,
    to_stride: int,
    source: Pointer,
    strides: Sequence[int],
    depth: int,
    widths: Sequence[int],
) -> None:
    """Copies `depth` rows of a panel, whose `strides` step a row and a column, into scratch."""
    (row_stride, column_stride), lanes = strides, b.lanes
    turned = depth // lanes if row_stride == 1 and column_stride > 1 else 0
    # Vectors of equal width share a loop: a transpose is a lot of code.
    for width in sorted(set(widths)):
        first = widths.index(width)
        with b.loop(first, first + widths.count(width)) as v:
            vector, vector_to = source + v * (lanes * column_stride), to + v * lanes
            if turned:
                with b.loop(0, turned) as block:
                    corner = vector + block * lanes
                    rows = [b.load(corner + i % width * column_stride) for i in range(lanes)]
                    corner_to = vector_to + block * (lanes * to_stride)
                    for k, row in enumerate(_transpose(b, rows)):
                        b.store(corner_to + k * to_stride, row)
            if turned * lanes < depth:
                with b.loop(turned * lanes, depth) as k:
                    value = b.load(vector + k * row_stride, width, column_stride)
                    b.store(vector_to + k * to_stride, value)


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
