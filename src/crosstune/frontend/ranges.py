"""The sizes of a model's inputs that may differ from call to call."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from crosstune import sizes
from crosstune.kernel.types import Shape
from crosstune.runtime.formulas import extent_of

Point = tuple[int, ...]  # For each size, which of its values it has, counted from 0.

_LONGEST_STEP = 1 << 12
_LOWERING = 0.95  # Each step on the way down keeps this much of every size.


class Multiple(NamedTuple):
    """An extent that follows a size: size * factor // divisor + offset."""

    name: str
    factor: int
    divisor: int
    offset: int


Extent = int | str | Multiple


@dataclass(frozen=True)
class Ranges:
    names: tuple[str, ...]  # Of the sizes.
    values: tuple[range, ...]
    # For each input, an extent or the name of a size for each axis.
    dims: tuple[tuple[Extent, ...], ...]

    @staticmethod
    def of(
        shapes: Mapping[str, Sequence[int | range]], declared: Mapping[str, Sequence[Any] | None]
    ) -> Ranges | None:
        """Axes that the model gives one name are one size."""
        found, dims = dict[str, range](), []
        for name, shape in shapes.items():
            own: list[int | str] = []
            for axis, extent in enumerate(shape):
                symbol = (declared[name] or [None] * len(shape))[axis]
                own.append(extent if isinstance(extent, int) else symbol or f"{name}[{axis}]")
                found |= {str(own[-1]): extent} if isinstance(extent, range) else {}
            dims.append(tuple(own))
        return Ranges(tuple(found), tuple(found.values()), tuple(dims)) if found else None

    def _filled(self, extents: Sequence[Any]) -> list[tuple[Any, ...]]:
        by_name = dict(zip(self.names, extents, strict=True))
        return [tuple(extent_of(dim, by_name) for dim in own) for own in self.dims]

    @property
    def shapes(self) -> list[Shape]:
        """The inputs', with a `Size` for each extent that varies."""
        return self._filled([sizes.variable(*pair) for pair in enumerate(self.values)])

    @property
    def taken(self) -> list[tuple[int | range, ...]]:
        """The same, as a user gives them."""
        return self._filled([x if len(x) > 1 else x.start for x in self.values])

    def entries(self) -> tuple[list[dict[str, Any]], list[list[Any]]]:
        """As a manifest has them: the sizes that vary, and each input's axes."""
        sizes = [
            {"name": name, "first": x[0], "last": x[-1], "step": x.step, "typical": x[typical]}
            for name, x, typical in zip(self.names, self.values, self.typical, strict=True)
            if len(x) > 1
        ]
        pairs = (zip(*own, strict=True) for own in zip(self.dims, self.taken, strict=True))
        return sizes, [[x if isinstance(x, int) else dim for dim, x in own] for own in pairs]

    def shapes_at(self, point: Point) -> list[Shape]:
        return self._filled([own[n] for own, n in zip(self.values, point, strict=True)])

    def point_of(self, shapes: Sequence[Shape]) -> Point | None:
        """None if it does not take them."""
        given = {
            dim: extent
            for own, shape in zip(self.dims, shapes, strict=True)
            for dim, extent in zip(own, shape, strict=False)
        }
        pairs = [
            (own, given.get(name, -1)) for name, own in zip(self.names, self.values, strict=True)
        ]
        if any(extent not in own for own, extent in pairs):
            return None
        point = tuple(own.index(extent) for own, extent in pairs)
        return point if self.shapes_at(point) == list(shapes) else None

    def between(self, shares: Sequence[float]) -> Point:
        """That far along each range, on a logarithmic scale."""
        wanted = (x[0] * (x[-1] / x[0]) ** t for x, t in zip(self.values, shares, strict=True))
        return tuple(round((n - x[0]) / x.step) for x, n in zip(self.values, wanted, strict=True))

    @property
    def typical(self) -> Point:
        return self.between([0.5] * len(self.values))

    @property
    def workload(self) -> dict[Point, float]:
        """The sizes that matter most and their weights, where the kind of model tells."""
        return {}

    def lowered(self, point: Point, fits: Callable[[Point], bool]) -> Point:
        """The point if it fits, and else the first that does on the way down to the least sizes."""
        while any(point) and not fits(point):
            point = tuple(int(_LOWERING * n) for n in point)
        return point

    def spread(self, count: int) -> list[Point]:
        """Evenly on those scales, so that small sizes count as much as large ones."""
        steps = [math.sqrt(prime) % 1 for prime in (5, 2, 3, 7, 11, 13, 17, 19)]
        steps += [math.sqrt(23 + 2 * n) % 1 for n in range(len(self.values) - len(steps))]
        steps = steps[: len(self.values)]
        return [self.between([n * step % 1 for step in steps]) for n in range(1, count + 1)]

    def joined(self, examples: Sequence[Shape]) -> Ranges:
        """The same axis of two inputs is one size, if it has one range and the examples agree."""
        first: dict[tuple[int, range, int], str] = {}
        ranges = self
        for own, shape in zip(self.dims, examples, strict=True):
            for axis, (dim, extent) in enumerate(zip(own, shape, strict=False)):
                if isinstance(dim, str) and dim in ranges.names:
                    number = ranges.names.index(dim)
                    same = first.setdefault((axis, ranges.values[number], extent), dim)
                    if same != dim and same in ranges.names:
                        ranges = ranges._without(number, same)
        return ranges

    def _without(self, number: int, same: str) -> Ranges:
        """That size becomes the one of this name."""
        name, kept = self.names[number], [n for n in range(len(self.names)) if n != number]

        def renamed(dim: Extent) -> Extent:
            if isinstance(dim, Multiple):
                return dim._replace(name=same) if dim.name == name else dim
            return same if dim == name else dim

        dims = tuple(tuple(map(renamed, own)) for own in self.dims)
        return Ranges(tuple(self.names[n] for n in kept), tuple(self.values[n] for n in kept), dims)

    def within(self, constraint: sizes.Constraint) -> Ranges | None:
        """None if the values that are left make no range."""
        number, values = constraint.number, list(self.values)
        if constraint.other is not None:
            return self._without(number, self.names[constraint.other])
        own = values[number]
        allowed = own.start + own.step * np.flatnonzero(constraint.allowed)
        if len(set(np.diff(allowed).tolist())) > 1:  # Stretches that repeat. Their multiples stay.
            starts = allowed[1:][np.diff(allowed) > own.step]
            period = int(starts[1] - starts[0]) if len(starts) > 1 else int(starts[0] - allowed[0])
            allowed = allowed[allowed % period == 0] if period <= _LONGEST_STEP else allowed[:0]
        if not len(allowed) or len(gaps := set(np.diff(allowed).tolist())) > 1:
            return None
        values[number] = range(int(allowed[0]), int(allowed[-1]) + 1, min(gaps, default=1))
        return replace(self, values=tuple(values))


def covering(names: Sequence[str], sets: Sequence[Sequence[Shape]]) -> Ranges | None:
    """The ranges that take each set of these inputs' shapes. None if all sets are the same."""
    found: dict[tuple[int, ...], str] = {}
    dims = []
    for name, shapes in zip(names, zip(*sets, strict=True), strict=True):
        axes = enumerate(zip(*shapes, strict=True))
        own = (found.setdefault(x, f"{name}[{n}]") if len(set(x)) > 1 else x[0] for n, x in axes)
        dims.append(tuple(own))
    values = (range(min(x), max(x) + 1, math.gcd(*(n - min(x) for n in x))) for x in found)
    return Ranges(tuple(found.values()), tuple(values), tuple(dims)) if found else None
