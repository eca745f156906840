"""Reads the option values that have a syntax of their own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from crosstune.errors import UsageError
from crosstune.kernel.types import Shape

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_EXTENT = r"[0-9]+(?:\.\.[0-9]+(?::0*[1-9][0-9]*)?)?"
_SHAPE = f"{_EXTENT}(?:[xX]{_EXTENT})*"


def parse_budget(text: str) -> float:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) ?([smh]?)", text.strip().lower())
    if not match or not float(match[1]):
        raise UsageError(
            f"--budget {text!r} is not a length of time. Write a positive number of seconds, "
            "minutes or hours, such as 90, 90s, 5m or 1h."
        )
    return float(match[1]) * _SECONDS[match[2]]


def _extent(text: str) -> Any:
    """FIRST..LAST, or FIRST..LAST:STEP, is a range."""
    first, *rest = map(int, re.split(r"\.\.|:", text))
    return range(first, rest[0] + 1, *rest[1:]) if rest else first


def parse_shape_sets(texts: Sequence[str]) -> list[dict[str, Shape]]:
    """`NAME=1x32,1x64` makes two sets. An input with one shape has it in all of them."""
    named: dict[str, list[Shape]] = {}
    for text in texts:
        match = re.fullmatch(f"(.+)=({_SHAPE}(?:,{_SHAPE})*)", text.strip())
        if not match:
            raise UsageError(
                f"--shape {text!r} is not a name and a shape. Write it like input_ids=1x128, "
                "or input_ids=1..8x1..512."
            )
        shapes = [tuple(map(_extent, shape.split("x"))) for shape in match[2].lower().split(",")]
        if named.setdefault(match[1], shapes) != shapes:
            raise UsageError(
                f"--shape names {match[1]} twice. For several shapes, list them like "
                "input_ids=1x32,1x64."
            )
    count = max(map(len, named.values()), default=1)
    if any(len(shapes) not in (1, count) for shapes in named.values()):
        raise UsageError(f"--shape has lists of unlike length. Give each input 1 shape or {count}.")
    return [{name: own[n % len(own)] for name, own in named.items()} for n in range(count)]


def parse_shapes(texts: Sequence[str]) -> dict[str, Shape]:
    shapes, *more = parse_shape_sets(texts)
    if more:
        raise UsageError("Only `tune` takes several shapes at once. Give each input one.")
    return shapes
