"""Recognises a log by its content, and reads all of it that can be read."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from crosstune.records.logs import ansor, metaschedule
from crosstune.records.logs.text import content_lines
from crosstune.records.types import Device, Record

_LINES_TO_RECOGNISE = 100
_STARTS = (ansor.START, metaschedule.START, metaschedule.WORKLOAD_START)
# All that a line of the wrong structure can raise while it is taken apart.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Unreadable(NamedTuple):
    line: int
    reason: str


def is_log(path: Path) -> bool:
    with closing(content_lines(path)) as lines:
        head = itertools.islice(lines, _LINES_TO_RECOGNISE)
        return any(start.match(line.text) for line in head for start in _STARTS)


def read_log(path: Path, device: Device) -> Iterator[Record | Unreadable]:
    for number, text, fault in content_lines(path):
        if fault:
            yield Unreadable(number, fault)
        elif not metaschedule.WORKLOAD_START.match(text):
            yield _parse(number, text, device)


def _parse(number: int, text: str, device: Device) -> Record | Unreadable:
    try:
        row = json.loads(text)
        parse = ansor.parse if isinstance(row, dict) else metaschedule.parse
        return parse(row, device)
    except json.JSONDecodeError:
        return Unreadable(number, "it is cut off, or is not JSON")
    except _MALFORMED as error:
        return Unreadable(number, f"it is not an Ansor or MetaSchedule record ({str(error)[:80]})")
