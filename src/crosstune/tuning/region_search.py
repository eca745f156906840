"""Covers a PyTorch model's ranges with exports, each of which is right in some region of them.

An export holds only where PyTorch's guards do. So the model is exported again at a size that no
export covers yet, until none is left. The ranges are narrowed where that cannot be done.

Native code does not branch, so a region goes without an export of its own where that is safe:

- The two exports are the same, node for node.
- The guard is one of PyTorch's own about a special size, and the export is seen to be right there.
- The region is a special size, such as a length of 1, at which the model does the same arithmetic
  as elsewhere, and the export for elsewhere is seen to be right there.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crosstune.arrays import Array, resized
from crosstune.check.pytorch import ExportComparison
from crosstune.errors import MismatchError, ModelError
from crosstune.frontend import branching
from crosstune.frontend.pytorch.guards import Condition
from crosstune.frontend.pytorch.original import Original
from crosstune.frontend.ranges import Point, Ranges
from crosstune.frontend.regions import NONE, Region, RegionMap, holds_at
from crosstune.frontend.source import Source, open_model
from crosstune.kernel.types import Shape
from crosstune.sizes import Constraint

_MOST_REGIONS = 8
_MOST_FAILURES = 6  # Sizes at which the model cannot be exported, before the search ends.
_TIED = "Two of its sizes have to be equal."


def open_export(original: Original, path: Path, shapes: Iterable[Sequence[int | range]]) -> Source:
    """Opens a file that `original.export` wrote, with a shape or with ranges for each input."""
    named: dict[str, Any] = dict(zip(original.examples, shapes, strict=True))
    return open_model(
        path, named, original.examples, ranged=True, lenient=True, label=original.name
    )


class Covering(NamedTuple):
    searched: Ranges  # The regions' masks are over these.
    kept: Ranges  # Each point of them is in some region.
    regions: Sequence[Region]
    exports: Sequence[branching.Export]


class _Traced(NamedTuple):
    export: branching.Export
    source: Source
    masks: Sequence[Array]  # Those of the region around the sizes that it was traced at.
    arithmetic: Sequence[Hashable]


class RegionSearch:
    def __init__(self, original: Original, ranges: Ranges, folder: Path) -> None:
        self._original = original
        self._ranges = ranges
        self._paths = (folder / f"export{number}.onnx" for number in itertools.count())
        self._traces: list[_Traced] = []  # Those that some region needs.
        self._regions: list[Region] = []

    @property
    def _example(self) -> Point:
        return self._point_of([x.shape for x in self._original.examples.values()])

    @property
    def _usual(self) -> Point:
        """The examples' sizes, but for 0 and 1, at which a trace holds for no others."""
        pairs = zip(self._ranges.values, self._example, strict=True)
        return tuple(min(n + sum(x < 2 for x in row[n : n + 2]), len(row) - 1) for row, n in pairs)

    def _point_of(self, shapes: Sequence[Shape]) -> Point:
        point = self._ranges.point_of(shapes)
        assert point is not None
        return point

    def _map(self, *more: Region) -> RegionMap:
        return RegionMap(self._ranges, [*self._regions, *more])

    def run(self, may_branch: bool) -> Covering:
        """Warns if it narrows the ranges. Raises ModelError if the examples cannot be exported."""
        asked = self._ranges.taken
        if self._usual != self._example:
            with contextlib.suppress(ModelError, MismatchError):
                self._add_region(self._usual)
        if self._map().export_at(self._example) == NONE:
            self._add_region(self._example)
        reason, keeps_all = self._cover(may_branch)
        if not keeps_all:
            number = self._map().export_at(self._example)
            self._regions = [x for x in self._regions if x.export == number]
        kept = self._map().ranges_around(self._example)
        if kept.taken != asked:
            warnings.warn(
                f"Not every size of {self._original.describe(asked)} can be exported. It is tuned "
                f"for {self._original.describe(kept.taken)}. {reason or _TIED}",
                stacklevel=1,
            )
        return Covering(self._ranges, kept, self._regions, [x.export for x in self._traces])

    def _cover(self, may_branch: bool) -> tuple[str, bool]:
        """Adds regions while sizes are left.

        Returns why any still are, and whether to keep other exports than that of the examples.
        """
        failed: dict[Point, str] = {}
        while len(failed) < _MOST_FAILURES:
            if len(self._traces) > 1 and not may_branch:
                return "It runs other code at other sizes, and native code does not branch.", False
            left = (x for x in self._map().points(NONE, self._usual) if x not in failed)
            if (point := next(left, None)) is None:
                break
            if len(self._regions) == _MOST_REGIONS or self._needs_one_for_each_size():
                return "Its code differs between too many of those sizes.", False
            try:
                self._add_region(point)
            except (ModelError, MismatchError) as error:
                cause = str(error).removeprefix(f"{self._original.name}: ")
                sizes = self._original.describe(self._ranges.shapes_at(point))
                failed[point] = f"At {sizes}, {cause}"
        return next(iter(failed.values()), ""), True

    def _needs_one_for_each_size(self) -> bool:
        """Whether the last three exports each have just one value of a size that has many."""
        last = [self._single_sizes(x.masks) for x in self._traces[-3:]]
        common = set.intersection(*last) if len(last) == 3 else ()
        return any(len(self._ranges.values[axis]) > _MOST_REGIONS for axis in common)

    def _single_sizes(self, masks: Sequence[Array]) -> set[int]:
        """Returns the numbers of the sizes of which the masks leave just one value."""
        found = set()
        for axis, values in enumerate(self._ranges.values):
            allowed = np.ones(len(values), np.bool_)
            for mask in masks:
                allowed &= mask.any(tuple(n for n in range(mask.ndim) if n != axis))
            if allowed.sum() == 1:
                found.add(axis)
        return found

    def _add_region(self, point: Point) -> None:
        """Exports the model at a point. Raises ModelError or MismatchError if that fails."""
        shapes = self._ranges.shapes_at(point)
        has_ones = any(x[n] < 2 for x, n in zip(self._ranges.values, point, strict=True))
        # Broadcasts and `squeeze` take a size that is free not to be 1.
        new = self._trace(shapes, least_free=2 if has_ones else 0)
        if self._traces and new.export.output_types != self._traces[0].export.output_types:
            raise ModelError("its outputs differ in number or in type.")
        point = self._point_of(shapes)
        for number, old in enumerate(self._traces):
            if branching.are_same(old.export, new.export):
                self._regions.append(Region(number, new.masks))
                return
            is_special = self._single_sizes(new.masks) > self._single_sizes(old.masks)
            if is_special and new.arithmetic == old.arithmetic:
                comparison = ExportComparison(self._original, old.source)
                if self._is_right(comparison, point):
                    others = (x for x in old.masks if holds_at(x, point))
                    self._regions.append(Region(number, [*new.masks, *others]))
                    return
        self._regions.append(Region(len(self._traces), new.masks))
        self._traces.append(new)

    def _trace(self, shapes: Sequence[Shape], least_free: int) -> _Traced:
        """Exports the model at these shapes. Sizes under `least_free` are fixed in the export."""
        original, path = self._original, next(self._paths)
        inputs, varying = {}, {}
        for (name, x), shape, dims in zip(
            original.examples.items(), shapes, self._ranges.dims, strict=True
        ):
            inputs[name] = resized(x, shape)
            axes = (axis for axis, dim in enumerate(dims) if isinstance(dim, str))
            varying[name] = [axis for axis in axes if shape[axis] >= least_free]
        guards, arithmetic = original.export(inputs, varying, path)
        source = open_export(original, path, shapes)
        comparison = ExportComparison(original, source)
        comparison.at(shapes)
        conditions = guards.conditions(self._ranges, self._point_of(shapes))
        while not self._regions and (tied := self._with_a_tie(conditions)):
            self._ranges = tied
            conditions = guards.conditions(tied, self._point_of(shapes))
        masks = self._needed(conditions, self._point_of(shapes), comparison)
        return _Traced(branching.Export(path), source, masks, arithmetic)

    def _with_a_tie(self, conditions: Sequence[Condition]) -> Ranges | None:
        """Returns the ranges with two sizes made one, if a guard needs them to be equal."""
        values, example = list(self._ranges.values), self._example
        grid = np.ix_(*values)
        for holds in (x.holds for x in conditions):
            if len(axes := [n for n, extent in enumerate(holds.shape) if extent > 1]) != 2:
                continue
            a, b = axes
            are_equal = values[a][example[a]] == values[b][example[b]]
            if are_equal and not (holds & (grid[a] != grid[b])).any():
                both = np.intersect1d(values[a], values[b]).tolist()
                step = math.lcm(values[a].step, values[b].step)
                values[a] = values[b] = range(both[0], both[-1] + 1, step)
                return replace(self._ranges, values=tuple(values)).within(Constraint(b, other=a))
        return None

    def _needed(
        self, conditions: Sequence[Condition], point: Point, comparison: ExportComparison
    ) -> list[Array]:
        """Leaves out each incidental condition that the export is seen to be right without."""
        masks, number = [x.holds for x in conditions if not x.is_incidental], len(self._traces)
        is_right: dict[Point, bool] = {}
        for holds in (x.holds for x in conditions if x.is_incidental):
            outside = self._map(Region(number, [*masks, ~holds]))
            if (other := next(outside.points(number, point), None)) is None:
                continue
            if other not in is_right:
                is_right[other] = self._is_right(comparison, other)
            if not is_right[other]:
                masks.append(holds)
        return masks

    def _is_right(self, comparison: ExportComparison, point: Point) -> bool:
        try:
            return comparison.at(self._ranges.shapes_at(point))
        except MismatchError:
            return False
