"""Gives formulas to the extents that ONNX Runtime's nodes were seen to produce.

An extent that never changed is taken to be fixed, and one that followed a known size to be its
multiple. Any other is a new size. A wrong guess costs only speed: a native part that is given other
shapes than it was built for leaves that call to ONNX Runtime.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from crosstune import sizes
from crosstune.frontend.ranges import Extent, Multiple, Ranges
from crosstune.kernel.types import Shape
from crosstune.sizes import Constraint, Size, is_variable, largest, smallest

Seen = tuple[int, ...]  # An extent on each feed.

_ROOM = 2  # A new size's range reaches this far beyond what was seen.


class Extents:
    """`limits` has narrower ranges for some sizes, by what was seen of them."""

    def __init__(self, limits: Mapping[Seen, range]) -> None:
        self._limits = limits
        self._sizes: list[tuple[Seen, range]] = []
        self._known: dict[Seen, Size] = {}
        self._noted: set[Size] = set()
        self._given = 0  # How many of the sizes are the user's.

    def declare(self, seen: Seen, values: range) -> Any:
        """One of the user's sizes."""
        self._given += 1
        return self._new(seen, values)

    def _new(self, seen: Seen, values: range) -> Any:
        self._sizes.append((seen, values := self._limits.get(seen, values)))
        self.note([size := sizes.variable(len(self._sizes) - 1, values)])
        return size

    def note(self, shape: Sequence[Any]) -> None:
        """Later extents may be the same as these."""
        for size in (x for x in shape if is_variable(x) and x not in self._noted):
            counts = [(np.array(seen) - own.start) // own.step for seen, own in self._sizes]
            self._noted.add(size)
            self._known.setdefault(tuple(sizes.value_at(size, counts).tolist()), size)

    def shape(self, shapes: Sequence[Shape]) -> Shape | None:
        """None if its rank varies, or if it was always empty."""
        if len(set(map(len, shapes))) > 1 or not any(map(math.prod, shapes)):
            return None
        return tuple(map(self._extent, zip(*shapes, strict=True)))

    def _extent(self, seen: Seen) -> Any:
        if len(set(seen)) == 1:
            return seen[0]
        if seen in self._known:
            return self._known[seen]
        for number, (base, values) in enumerate(self._sizes):
            (x, y), *others = sorted(set(zip(base, seen, strict=True)))
            slopes = {Fraction(b - y, a - x) if a != x else Fraction(0) for a, b in others}
            factor = slopes.pop()
            if len(others) > 1 and not slopes and factor > 0 and factor.denominator == 1:
                size = (sizes.variable(number, values) - x) * int(factor) + y
                if smallest(size) > 0:
                    return size
        return self._new(seen, self._range_around(seen))

    def _range_around(self, seen: Seen) -> range:
        """It is stretched as far as the user's size that it follows most closely can go."""
        lows = highs = found = np.array(seen, float)
        given = [(np.array(base), own) for base, own in self._sizes[: self._given]]
        if varied := [(base, own) for base, own in given if base.std()]:
            base, values = max(varied, key=lambda pair: np.corrcoef(pair[0], found)[0, 1])
            base, last = np.maximum(base, 1), base.argmax()
            lows, highs = found * values[0] / base, found[last : last + 1] * values[-1] / base[last]
        first = max(int(lows.min()) // _ROOM, 1)
        stop = int(max(highs.max(), found.max())) * _ROOM + 1
        return range(first, min(stop, first + sizes.MOST_VALUES))

    def narrowed(self, constraint: Constraint) -> dict[Seen, range]:
        """The limit that meets it, if there is one that keeps most of what was seen."""
        seen, values = self._sizes[constraint.number]
        if constraint.other is not None:
            return {}
        ranges = Ranges(("",), (values,), ()).within(Constraint(0, constraint.allowed))
        if not ranges or len(own := ranges.values[0]) < 2:
            return {}
        in_step = all((n - own.start) % own.step == 0 for n in seen)
        return {seen: own} if in_step and 2 * sum(n in own for n in seen) > len(seen) else {}


def ranges_of(shapes: Sequence[Shape]) -> Ranges | None:
    """For a part with these inputs. An extent that is a multiple of another stays tied to it."""
    dims: dict[Any, Extent] = {}
    bases: dict[Size, range] = {}
    varying = dict.fromkeys(x for shape in shapes for x in shape if is_variable(x))
    for size in sorted(varying, key=lambda x: largest(x) - smallest(x)):
        multiples = (_as_multiple(size, base, str(dims[base])) for base in bases)
        if multiple := next(filter(None, multiples), None):
            dims[size] = multiple
        else:
            step = math.gcd(*(factor for atoms, factor in size.terms.items() if atoms))
            dims[size] = f"size{len(bases)}"
            bases[size] = range(max(smallest(size), 0), largest(size) + 1, step)[
                : sizes.MOST_VALUES
            ]
    names, axes = [str(dims[x]) for x in bases], (tuple(dims.get(x, x) for x in s) for s in shapes)
    return Ranges(tuple(names), tuple(bases.values()), tuple(axes)) if bases else None


def _as_multiple(size: Size, base: Any, name: str) -> Multiple | None:
    ratio = Fraction(largest(size) - smallest(size), largest(base) - smallest(base))
    offset = size - base * ratio.numerator // ratio.denominator
    return None if is_variable(offset) else Multiple(name, *ratio.as_integer_ratio(), offset)
