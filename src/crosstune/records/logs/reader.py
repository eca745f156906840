"""Recognises a log by its content, and reads all of it that can be read."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from crosstune.records.logs import ansor, autotvm, metaschedule, results
from crosstune.records.logs.text import content_lines
from crosstune.records.types import Device, Record

_LINES_TO_RECOGNISE = 100
_STARTS = (ansor.START, metaschedule.START, metaschedule.WORKLOAD_START, results.START)
# All that a line of the wrong structure can raise while it is taken apart.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Unreadable(NamedTuple):
    line: int
    reason: str


def is_log(path: Path) -> bool:
    return _has_line(path, _STARTS)


def is_autotvm_log(path: Path) -> bool:
    return _has_line(path, [autotvm.START])


def names_its_devices(path: Path) -> bool:
    return not _has_line(path, _STARTS[:-1])


def _has_line(path: Path, starts: Sequence[re.Pattern[str]]) -> bool:
    with closing(content_lines(path)) as lines:
        head = itertools.islice(lines, _LINES_TO_RECOGNISE)
        return any(start.match(line.text) for line in head for start in starts)


def read_log(path: Path, device: Device) -> Iterator[Record | Unreadable]:
    for number, text, fault in content_lines(path):
        if fault:
            yield Unreadable(number, fault)
        elif not metaschedule.WORKLOAD_START.match(text):
            yield _parse(number, text, device)


def _parse(number: int, text: str, device: Device) -> Record | Unreadable:
    try:
        row = json.loads(text)
        if results.START.match(text):
            return results.parse(row)
        if not device.name:
            return Unreadable(number, "it is another tuner's, and needs --device")
        parse = ansor.parse if isinstance(row, dict) else metaschedule.parse
        return parse(row, device)
    except json.JSONDecodeError:
        return Unreadable(number, "it is cut off, or is not JSON")
    except _MALFORMED as error:
        if autotvm.START.match(text):
            return Unreadable(number, autotvm.REASON)
        kinds = "a crosstune" if results.START.match(text) else "an Ansor or MetaSchedule"
        return Unreadable(number, f"it is not {kinds} record ({str(error)[:80]})")
