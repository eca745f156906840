"""Divides ranges into regions, in each of which a different export of a model is the right one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from crosstune.arrays import Array
from crosstune.frontend.ranges import Point, Ranges

NONE = -1
_MOST_STEPS = 64  # That are tried for a narrower range.


class Region(NamedTuple):
    export: int  # The number of the export that is right in it.
    masks: Sequence[Array]  # It is where all are true. Each has an axis for each size, or 1 there.


def holds_at(mask: Array, point: Point) -> bool:
    return bool(mask[tuple(n % extent for n, extent in zip(point, mask.shape, strict=True))])


class RegionMap:
    """Says which export is right at each point of the ranges.

    The values of a size that no mask tells apart are one *class*. `classes` has each value's, for
    each size. `table` has an export's number, or NONE, for each combination of classes. Where
    regions overlap, the first one counts.
    """

    def __init__(self, ranges: Ranges, regions: Sequence[Region]) -> None:
        self.ranges = ranges
        masks = [mask for region in regions for mask in region.masks]
        found = [_classes(masks, axis, len(x)) for axis, x in enumerate(ranges.values)]
        self.classes = [classes for _, classes in found]
        members = np.ix_(*(firsts for firsts, _ in found))
        self.table = np.full([x.size for x in members], NONE, np.int32)
        for region in regions:
            inside = self.table == NONE
            for mask in region.masks:
                inside &= mask[tuple(x % n for x, n in zip(members, mask.shape, strict=True))]
            self.table[inside] = region.export

    def export_at(self, point: Point) -> int:
        return int(self.table[tuple(x[n] for x, n in zip(self.classes, point, strict=True))])

    def points(self, export: int, near: Point) -> Iterator[Point]:
        """Yields points that have this export, or NONE, from each such combination of classes.

        First come those that are closest to `near`, and then the classes' middles and ends.
        """
        choices = [
            [_choices(np.flatnonzero(classes == n), place) for n in range(classes.max() + 1)]
            for classes, place in zip(self.classes, near, strict=True)
        ]
        cells = np.argwhere(self.table == export)
        distances = sum(
            np.abs(np.array([x[0] for x in each]) - place)[cells[:, axis]]
            for axis, (each, place) in enumerate(zip(choices, near, strict=True))
        )
        seen = set()
        for turn, cell in itertools.product(range(4), np.argsort(distances, kind="stable")):
            pairs = zip(choices, cells[cell], near, strict=True)
            point = tuple(x[n][0 if x[n][0] == place else turn] for x, n, place in pairs)
            if point not in seen:
                seen.add(point)
                yield point

    def ranges_around(self, around: Point, export: int | None = None) -> Ranges:
        """Returns wide ranges around a point, all through which this export is right, or any is."""
        wanted = self.table != NONE if export is None else self.table == export
        box = [range(n, n + 1) for n in around]
        for axis in reversed(range(len(box))):
            box[axis] = _longest_run(self._along(axis, box, wanted), around[axis])
        pairs = zip(self.ranges.values, box, strict=True)
        kept = (range(x[run[0]], x[run[-1]] + 1, x.step * run.step) for x, run in pairs)
        return replace(self.ranges, values=tuple(kept))

    def _along(self, axis: int, box: Sequence[range], wanted: Array) -> Array:
        """For each value of one size, whether the table is `wanted` for all the others in a box."""
        used = [np.unique(x[run]) for x, run in zip(self.classes, box, strict=True)]
        used[axis] = np.arange(wanted.shape[axis])
        others = tuple(n for n in range(len(box)) if n != axis)
        return np.asarray(wanted[np.ix_(*used)].all(others))[self.classes[axis]]


def _classes(masks: Sequence[Array], axis: int, count: int) -> tuple[Array, Array]:
    """Returns the first member of each class along an axis, and each value's class."""
    rows = [np.moveaxis(x, axis, 0).reshape(count, -1) for x in masks if x.shape[axis] > 1]
    packed = np.packbits(np.hstack([np.zeros((count, 1), np.bool_), *rows]), axis=1)
    keys = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel()
    _, firsts, classes = np.unique(keys, return_index=True, return_inverse=True)
    return firsts, classes


def _choices(members: Array, near: int) -> list[int]:
    places = np.abs(members - near).argmin(), len(members) // 2, -1, 0
    return [int(members[place]) for place in places]


def _longest_run(allowed: Array, through: int) -> range:
    """Returns the most places with one step between them that are allowed and include a place."""
    gaps = np.unique(np.abs(np.flatnonzero(allowed) - through))[1 : _MOST_STEPS + 1]
    runs = (run_through(allowed, through, step) for step in gaps.tolist())
    return max([range(through, through + 1), *runs], key=len)


def run_through(allowed: Array, place: int, step: int) -> range:
    """Returns the allowed places on both sides of one, in those steps, up to the first gaps."""
    before, after = (int(np.append(allowed[place::n], False).argmin()) for n in (-step, step))
    return range(place - (before - 1) * step, place + after * step, step)
