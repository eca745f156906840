"""Times whole models beside each other, by paired ratios in one run."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

_PAUSE_S = 0.1  # Every runtime's threads spin after a call, and would slow the next one.
_BURST_S = 0.08
_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Comparison:
    rounds_s: Mapping[str, list[float]]  # Each runtime's median call in each round.

    def latency_s(self, name: str) -> float:
        return statistics.median(self.rounds_s[name])

    def ratios(self, name: str, peer: str) -> list[float]:
        """The speed of `name` as a multiple of the peer's, round by round."""
        return [b / a for a, b in zip(self.rounds_s[name], self.rounds_s[peer], strict=True)]

    def speedup(self, name: str, peer: str) -> float:
        return statistics.median(self.ratios(name, peer))


def compare(
    calls: Mapping[str, Callable[[], object]], rounds: int, seconds: float = float("inf")
) -> Comparison:
    """Alternates bursts of the calls, for fewer rounds if `seconds` run out."""
    start = time.monotonic()
    rounds_s: dict[str, list[float]] = {name: [] for name in calls}
    for done in range(rounds):
        elapsed_s = time.monotonic() - start
        if done >= _FEWEST_ROUNDS and elapsed_s * (done + 1) / done > seconds:
            break
        for name in list(calls)[:: -1 if done % 2 else 1]:
            time.sleep(_PAUSE_S)
            rounds_s[name].append(_burst_s(calls[name]))
    return Comparison(rounds_s)


def in_turn(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
    return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]


def least_seconds(latency_s: float, runtimes: int) -> float:
    """About how long the shortest comparison takes."""
    return _FEWEST_ROUNDS * runtimes * (_PAUSE_S + latency_s + max(_BURST_S, 3 * latency_s))


def _burst_s(call: Callable[[], object]) -> float:
    call()  # Wakes its threads and refills the caches.
    times_s: list[float] = []
    while len(times_s) < 3 or sum(times_s) < _BURST_S:
        start = time.perf_counter()
        call()
        times_s.append(time.perf_counter() - start)
    return statistics.median(times_s)
