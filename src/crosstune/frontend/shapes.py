"""Turns a model's declared input dimensions and the user's `--shape` flags into shapes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from crosstune.errors import UsageError
from crosstune.kernel.types import Shape
from crosstune.sizes import MOST_VALUES, format_extent

# A dimension is a size, a symbol that inputs may share, or None for an unnamed dynamic one.
Dim = int | str | None
Dims = tuple[Dim, ...]

_USUAL_RANGES = {1: range(1, 9), 128: range(1, 513), 224: range(64, 513)}


def bind_shapes(
    label: str,
    declared: Mapping[str, Dims | None],
    given: Mapping[str, Shape],
    defaults: Mapping[str, int] | None = None,
    ranged: bool = False,
) -> dict[str, Shape]:
    """A shape for every input, in the order of `declared`. A `range` may stand for any size.

    A size given for a symbol holds in every input that shares it, and `defaults` covers the
    symbols that remain. An input declared as None has no known rank. Errors start with `label`,
    and suggest ranges if the caller takes them, as `ranged` says.
    """
    given = {name: tuple(map(_plain, shape)) for name, shape in given.items()}
    for name, shape in given.items():
        _check_fit(label, declared, name, shape)
    sizes = {**(defaults or {}), **_symbol_sizes(label, declared, given)}
    bound: dict[str, Shape] = {}
    for name, dims in declared.items():
        if name in given:
            bound[name] = given[name]
        elif dims is not None and (filled := _fill(dims, sizes)) is not None:
            bound[name] = filled
    if missing := {name: dims for name, dims in declared.items() if name not in bound}:
        found = ", ".join(f"{name} is {_show(dims)}" for name, dims in missing.items())
        raise UsageError(
            f"{label}: the model has dynamic dimensions ({found}). Pass the sizes that you will "
            f"run, such as {_example_flags(missing, sizes, ranged)}"
        )
    return bound


def unlike_symbols(declared: Mapping[str, Dims | None], given: Mapping[str, Shape]) -> set[str]:
    """Those that the given shapes give several sizes."""
    pairs = {
        (dim, _plain(size))
        for name, shape in given.items()
        for dim, size in zip(declared.get(name) or (), shape, strict=False)
        if isinstance(dim, str)
    }
    return {dim for dim, count in Counter(dim for dim, _ in pairs).items() if count > 1}


def format_shape(shape: Sequence[int | range]) -> str:
    """The shape as `--shape` takes it."""
    return "x".join(map(format_extent, shape))


def _plain(size: Any) -> Any:
    """A range ends just after its last value, and has more than one."""
    if isinstance(size, range) and size:
        return range(size[0], size[-1] + 1, size.step) if len(size) > 1 else size[0]
    return int(size) if isinstance(size, Integral) else size


def _check_fit(label: str, declared: Mapping[str, Dims | None], name: str, shape: Any) -> None:
    flag = f"{label}: --shape {name}={format_shape(shape)}"
    if name not in declared:
        raise UsageError(f"{flag} names no input. Use one of: {', '.join(declared)}.")
    if shape == declared[name]:
        return
    for size in (x for x in shape if isinstance(x, range)):
        if not 0 < len(size) <= MOST_VALUES or size.start < 0 or size.step < 1:
            raise UsageError(
                f"{flag} has a bad range. One rises from 0 or more, through at most "
                f"{MOST_VALUES:,} sizes."
            )
    if not all(isinstance(size, range) or (isinstance(size, int) and size > 0) for size in shape):
        raise UsageError(f"{flag} is not a shape. Give whole numbers of at least 1.")
    dims = declared[name]
    if dims is None:
        return
    if len(shape) != len(dims):
        raise UsageError(
            f"{flag} has {len(shape)} dimensions, but {name} has {len(dims)}: {_show(dims)}. "
            "Give one size for each."
        )
    for axis, (dim, size) in enumerate(zip(dims, shape, strict=True)):
        if isinstance(dim, int) and dim != size:
            raise UsageError(
                f"{flag} contradicts the model, which fixes dimension {axis} of {name} at {dim}: "
                f"{_show(dims)}. Keep that size, or export the model with that dimension dynamic."
            )


def _symbol_sizes(
    label: str, declared: Mapping[str, Dims | None], given: Mapping[str, Shape]
) -> dict[str, int]:
    sizes: dict[str, int] = {}
    setter: dict[str, str] = {}
    for name, shape in given.items():
        for dim, size in zip(declared[name] or (), shape, strict=False):
            if not isinstance(dim, str):
                continue
            setter.setdefault(dim, name)
            if sizes.setdefault(dim, size) != size:
                raise UsageError(
                    f"{label}: --shape makes the dimension {dim} both "
                    f"{format_extent(sizes[dim])} (in {setter[dim]}) and {format_extent(size)} "
                    f"(in {name}). Give it one size."
                )
    return sizes


def _fill(dims: Dims, sizes: Mapping[str, int]) -> Shape | None:
    filled = [sizes.get(dim) if isinstance(dim, str) else dim for dim in dims]
    known = tuple(size for size in filled if size is not None)
    return known if len(known) == len(dims) else None


def _example_flags(
    missing: Mapping[str, Dims | None], known: Mapping[str, int], ranged: bool
) -> str:
    """Flags that work when pasted: shared symbols get the same size in each."""
    sizes: dict[str, Any] = dict(known)
    flags = []
    for name, declared in missing.items():
        dims = (None, None) if declared is None else declared
        shape = []
        for axis, dim in enumerate(dims):
            if isinstance(dim, int):
                shape.append(dim)
                continue
            usual: Any = 1 if axis == 0 else (3, 224, 224)[axis - 1] if len(dims) == 4 else 128
            usual = _USUAL_RANGES.get(usual, usual) if ranged else usual
            shape.append(usual if dim is None else sizes.setdefault(dim, usual))
        flags.append(f"--shape {name}={format_shape(tuple(shape))}")
    return " ".join(flags)


def _show(dims: Dims | None) -> str:
    if dims is None:
        return "of unknown rank"
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in dims) + "]"
