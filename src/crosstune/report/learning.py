"""What `train`, `adapt` and `evaluate` show."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from crosstune.report.results import plain_table, print_table

if TYPE_CHECKING:
    from crosstune.api.learning import EvaluateResult, TrainResult


def percentages(activity: str) -> Callable[[float], None]:
    """Prints a line on stderr for each tenth of a long job."""
    shown = -1

    def show(done: float) -> None:
        nonlocal shown
        if int(10 * done) > shown:
            shown = int(10 * done)
            print(f"{activity}: {10 * shown}%", file=sys.stderr)

    return show


def print_training(result: TrainResult) -> None:
    print(
        f"Wrote {result.path}: {result.cost_model}, trained on {result.records:,} records of "
        f"{result.kernels} kernels from {', '.join(result.devices)}."
    )


def print_evaluation(result: EvaluateResult) -> None:
    table = plain_table("View", "Ranker", "Top-1", "Top-5", "Pairwise", left=2)
    for view, ours in (("trace", result), ("random start", result.random_start)):
        for ranker, row in (("this model", ours), ("random", ours.random)) if ours else ():
            table.add_row(view, ranker, *(f"{x:.3f}" for x in (row.top1, row.top5, row.pairwise)))
    print_table(table)
