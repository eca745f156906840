"""Reads the option values that have a syntax of their own."""

from __future__ import annotations

import re
from collections.abc import Sequence

from crosstune.errors import UsageError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def parse_budget(text: str) -> float:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) ?([smh]?)", text.strip().lower())
    if not match or not float(match[1]):
        raise UsageError(
            f"--budget {text!r} is not a length of time. Write a positive number of seconds, "
            "minutes or hours, such as 90, 90s, 5m or 1h."
        )
    return float(match[1]) * _SECONDS[match[2]]


def parse_shapes(texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts:
        match = re.fullmatch(r"(.+)=([0-9]+(?:[xX][0-9]+)*)", text.strip())
        if not match:
            raise UsageError(
                f"--shape {text!r} is not a name and a shape. Write it like input_ids=1x128."
            )
        shape = tuple(int(extent) for extent in match[2].lower().split("x"))
        if shapes.setdefault(match[1], shape) != shape:
            raise UsageError(f"--shape gives {match[1]} two shapes. Give each input one.")
    return shapes
