"""What the `data` commands show."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from crosstune.report.results import plain_table, print_table
from crosstune.report.text import print_line

if TYPE_CHECKING:
    from crosstune.commands.data import ImportResult
    from crosstune.records.logs.reader import Unreadable
    from crosstune.records.store import DeviceSummary

_LINE_S = 5.0
_LISTED_SKIPS = 20  # For each file.


def _counts(result: ImportResult) -> str:
    return (
        f"{result.records:,} new records, {result.failed:,} new failed trials, "
        f"{result.duplicates:,} duplicates, {result.skipped:,} lines skipped"
    )


class ImportWatcher:
    def __init__(self) -> None:
        self._skips: Counter[Path] = Counter()
        self._due = time.monotonic() + _LINE_S

    def skipped(self, file: Path, entry: Unreadable) -> None:
        self._skips[file] += 1
        if self._skips[file] <= _LISTED_SKIPS:
            print_line(f"{file}: line {entry.line} is skipped: {entry.reason}.", file=sys.stderr)
        elif self._skips[file] == _LISTED_SKIPS + 1:
            print_line(
                f"{file}: from line {entry.line} on, skips are only counted.", file=sys.stderr
            )

    def advanced(self, file: Path, result: ImportResult) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _LINE_S
            print_line(f"reading {file.name}: {_counts(result)}", file=sys.stderr)


def print_import(result: ImportResult) -> None:
    print_line(f"{_counts(result)}.")


def print_stats(summaries: Sequence[DeviceSummary]) -> None:
    if not summaries:
        print_line("The store is empty. `crosstune tune` and `crosstune data import` add to it.")
        return
    table = plain_table("Device", "Target", "Threads", "Kernels", "Records", "Failed", left=2)
    for row in summaries:
        device = row.device
        threads = str(device.threads) if device.kind == "cpu" and device.threads else ""
        counts = (f"{count:,}" for count in (row.kernels, row.records, row.failed))
        table.add_row(device.name, device.isa, threads, *counts)
    print_table(table)
