"""What `train` and `evaluate` show."""

from __future__ import annotations

from typing import TYPE_CHECKING

from crosstune.report.results import plain_table, print_table

if TYPE_CHECKING:
    from crosstune.api.learning import EvaluateResult, TrainResult


def print_training(result: TrainResult) -> None:
    print(
        f"Wrote {result.path}, trained on {result.records:,} records of {result.kernels} kernels "
        f"from {', '.join(result.devices)}."
    )


def print_evaluation(result: EvaluateResult) -> None:
    table = plain_table("View", "Ranker", "Top-1", "Top-5", "Pairwise", left=2)
    for view, ours in (("trace", result), ("random start", result.random_start)):
        for ranker, row in (("this model", ours), ("random", ours.random)) if ours else ():
            table.add_row(view, ranker, *(f"{x:.3f}" for x in (row.top1, row.top5, row.pairwise)))
    print_table(table)
