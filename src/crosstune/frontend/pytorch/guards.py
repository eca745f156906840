"""The conditions on its inputs' sizes that PyTorch relied on while it exported a model.

A trace follows one way through the model's code. PyTorch records each test of a size on that way
as a *guard*, such as `length <= 16`. The export is the model only where all of them hold.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from crosstune.arrays import Array
from crosstune.frontend.pytorch.programs import tensor_inputs
from crosstune.frontend.ranges import Point, Ranges

_MOST_POINTS = 1 << 24  # That one guard is evaluated at.
_TORCH_FOLDER = Path(torch.__file__).parent


def _chained(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(function, values)


# By the names of SymPy's classes and of those that PyTorch adds to them.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"Equality": np.equal, "StrictLessThan": np.less, "LessThan": np.less_equal},
    **{"Unequality": np.not_equal, "StrictGreaterThan": np.greater},
    **{"GreaterThan": np.greater_equal, "Not": np.logical_not, "Abs": np.abs, "Where": np.where},
    **{"And": _chained(np.logical_and), "Or": _chained(np.logical_or)},
    **{"Add": _chained(np.add), "Mul": _chained(np.multiply)},
    **{"Min": _chained(np.minimum), "Max": _chained(np.maximum)},
    **{"OpaqueUnaryFn_sqrt": np.sqrt, "OpaqueUnaryFn_log2": np.log2},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.true_divide),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), np.float_power),
    **dict.fromkeys(("ToFloat", "Identity"), np.asarray),
    **dict.fromkeys(("floor", "FloorToInt"), np.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), np.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), np.trunc),
    "RoundToInt": np.round,
}


class Condition(NamedTuple):
    """A guard that fails somewhere within the ranges."""

    holds: Array  # Booleans with an axis for each size. Its extent is 1 if that size has no say.
    # PyTorch's operators test for a few special sizes, such as 1, mostly to work out strides. The
    # export is usually right at those too, and a comparison with the model can tell.
    is_incidental: bool


class Guards:
    def __init__(self, program: ExportedProgram) -> None:
        self._shapes: list[Any] = [x.shape for x in tensor_inputs(program).values()]
        symbolic = (n for shape in self._shapes for n in shape if isinstance(n, torch.SymInt))
        self._environment = next((n.node.shape_env for n in symbolic), None)

    def conditions(self, ranges: Ranges, traced_at: Point) -> list[Condition]:
        """Evaluates the guards over the ranges, and returns those that do not hold everywhere."""
        grid = np.ix_(*(np.array(x) for x in ranges.values))
        symbols = self._symbols(ranges)
        found = []
        for guard, is_from_torch in self._guards():
            holds = _evaluated(guard, symbols, grid, traced_at)
            is_incidental = is_from_torch and (_is_exception(guard) or _holds_from_two(holds, grid))
            found.append(Condition(holds, is_incidental))
        for number, size in self._varying(ranges):
            if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
                found.append(Condition(grid[number] == grid[number].flat[traced_at[number]], False))
        # Broadcasts and `squeeze` take a size that varies not to be 1, and record no guard.
        for values, place in zip(grid, traced_at, strict=True):
            found += [Condition(values != n, True) for n in (0, 1) if values.flat[place] != n]
        return [x for x in found if not x.holds.all()]

    def _varying(self, ranges: Ranges) -> Iterator[tuple[int, Any]]:
        """Yields, for each axis with a range, its size's number and its extent in the trace."""
        for dims, shape in zip(ranges.dims, self._shapes, strict=True):
            pairs = zip(dims, shape, strict=True)
            yield from ((ranges.names.index(dim), n) for dim, n in pairs if isinstance(dim, str))

    def _symbols(self, ranges: Ranges) -> dict[Any, int]:
        """Returns the number of the size that each of PyTorch's symbols stands for."""
        # `_expr` is the symbol that the axis began with. In `expr`, equal ones have been merged.
        pairs = self._varying(ranges)
        return {n.node._expr: number for number, n in pairs if isinstance(n, torch.SymInt)}

    def _guards(self) -> Iterator[tuple[Any, bool]]:
        """Yields each guard, and whether it is PyTorch's code that made it and not the model's."""
        if (environment := self._environment) is None:
            return
        for guard in environment.guards:
            place = Path(getattr(guard.sloc.framework_loc, "filename", ""))
            yield guard.expr, place.is_relative_to(_TORCH_FOLDER)
        for assertions in environment.deferred_runtime_asserts.values():
            # The others are about sizes that depend on the data.
            yield from ((x.expr, False) for x in assertions if not free_unbacked_symbols(x.expr))


def _evaluated(
    guard: Any, symbols: Mapping[Any, int], grid: tuple[Array, ...], traced_at: Point
) -> Array:
    """Returns where the guard holds.

    Where that cannot be worked out, only the sizes of the trace count, at which it is known to.
    """
    numbers = {symbols[x] for x in guard.free_symbols if x in symbols}
    free = sorted(numbers, key=lambda number: grid[number].size)
    while math.prod(grid[number].size for number in free) > _MOST_POINTS:
        del free[0]
    values = [x if n in free else x.flat[traced_at[n]] for n, x in enumerate(grid)]
    holds = np.ones([1] * len(grid), np.bool_)
    try:
        with np.errstate(all="ignore"):
            holds = holds & _value(guard, {x: values[number] for x, number in symbols.items()})
    except KeyError:
        free = []
    for number in numbers.difference(free):
        holds = holds & (grid[number] == grid[number].flat[traced_at[number]])
    return holds


def _value(formula: Any, symbols: Mapping[Any, Any]) -> Any:
    if formula.is_Symbol:
        return symbols[formula]
    if formula.is_Number:
        return int(formula) if formula.is_Integer else float(formula)
    if not formula.args:
        return bool(formula)
    return _FUNCTIONS[type(formula).__name__](*(_value(x, symbols) for x in formula.args))


def _is_exception(guard: Any) -> bool:
    """Whether it rules out one value of something, and not one remainder."""
    return type(guard).__name__ == "Unequality" and "Mod" not in str(guard)


def _holds_from_two(holds: Array, grid: tuple[Array, ...]) -> bool:
    """Whether it fails only where a size is 0 or 1."""
    for values, extent in zip(grid, holds.shape, strict=True):
        holds = holds | (values < 2) if extent > 1 else holds
    return bool(holds.all())
