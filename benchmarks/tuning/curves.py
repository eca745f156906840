"""A run's latency as it goes on, and the speed-up of one run over another."""

from collections.abc import Sequence
from typing import NamedTuple

_NEAR = 1.03


class Point(NamedTuple):
    trials: int
    seconds: float
    latency_s: float


Curve = Sequence[Point]


class Speedup(NamedTuple):
    trials: float
    seconds: float


def arrival(curve: Curve, latency_s: float) -> Point | None:
    """The first point within 3% of a latency."""
    return next((point for point in curve if point.latency_s <= _NEAR * latency_s), None)


def speedup(curve: Curve, baseline: Curve) -> Speedup | None:
    """How much sooner a run came near the baseline's last latency. None if it never did.

    A run that is there before its first trial counts as having made one.
    """
    theirs, ours = (arrival(run, baseline[-1].latency_s) for run in (baseline, curve))
    if not ours:
        return None
    return Speedup(max(theirs.trials, 1) / max(ours.trials, 1), theirs.seconds / ours.seconds)
