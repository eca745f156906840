"""Shows a tuning run's progress on stderr: a live table on a terminal, plain lines elsewhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.table import Table

from crosstune.kernel.labels import kernel_label
from crosstune.report.results import clock, duration, plain_table
from crosstune.tuning.progress import Observer, Progress

_REDRAW_S = 0.5
_LINE_S = 10.0


@contextmanager
def watch() -> Iterator[Observer]:
    console = Console(stderr=True, markup=False, highlight=False)
    if not (console.is_terminal and console.is_interactive):
        yield _paced(lambda progress: print(_line(progress), file=sys.stderr, flush=True), _LINE_S)
        return
    # It is drawn only when told to: a thread of its own would run beside the timings.
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        yield _paced(lambda p: live.update(_table(p, console.height), refresh=True), _REDRAW_S)


def _paced(show: Observer, interval_s: float) -> Observer:
    """Passes on each new stage, and otherwise one update per interval."""
    stage, due = "importing", 0.0

    def observe(progress: Progress) -> None:
        nonlocal stage, due
        # Silent until the model is accepted, so that a refusal is the only message.
        if progress.kernels and (progress.stage != stage or time.monotonic() >= due):
            stage, due = progress.stage, time.monotonic() + interval_s
            show(progress)

    return observe


def _line(progress: Progress) -> str:
    estimate = f", about {duration(progress.latency_s)} a run" if progress.latency_s else ""
    return (
        f"{progress.stage}: {progress.trials} trials{estimate}, {clock(progress.remaining_s)} left"
    )


def _table(progress: Progress, height: int) -> Table:
    table = plain_table("Kernel", "Sketch", "Calls", "Trials", "Best", left=2)
    rows = sorted(progress.kernels, key=lambda row: -row.calls * (row.best_s or 0))
    shown = rows[: max(height - 6, 3)]
    for row in shown:
        best = duration(row.best_s) if row.best_s else "-"
        table.add_row(
            kernel_label(row.kernel), row.sketch, f"{row.calls:.3g}", str(row.trials), best
        )
    if len(rows) > len(shown):
        table.add_row(f"and {len(rows) - len(shown)} quicker ones")
    table.caption, table.caption_justify = _line(progress), "left"
    return table
