"""Chooses each layer's precision: the fastest mix whose error is within the bound.

If the lowest precision will do for all layers, they have it. Otherwise each is measured alone in
each narrow precision, and they are widened in the order of the error saved for the time lost.
Errors do not simply add up, so how far down that list to go is measured too.
"""

from __future__ import annotations

import bisect
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from crosstune.graph.precision import Precisions

_MARGIN = 0.8  # Of the bound, which has to hold on other inputs as well.
_LARGEST_LOSS = 1e3  # An overflow's counts as this.
_LEAST_TIME_S = 1e-9
_FEWEST_GROUPS = 4

Group = tuple[int, ...]  # Adjacent layers that are measured together, where time is short.


class Trials(Protocol):
    """Measurements of one network, on the inputs that are for choosing."""

    def error(self, precisions: Precisions) -> float:
        """The worst output's, against the reference."""
        ...

    def loss(self, precisions: Precisions) -> float:
        """Likewise, against the same network with every layer in float32."""
        ...

    def latencies_s(self, precision: str) -> Mapping[int, float]:
        """Each layer's."""
        ...


class _Option(NamedTuple):
    precision: str
    squared_loss: float
    latency_s: float


def ladder(lowest: str) -> list[str]:
    """tf32 has float16's digits and float32's range, so it mends what either half type lacks."""
    return list(dict.fromkeys([lowest, "tf32", "float32"]))


def choose(
    layers: Sequence[int], lowest: str, max_error: float, trials: Trials, seconds: float
) -> Precisions:
    start, bound = time.monotonic(), _MARGIN * max_error
    narrowest = dict.fromkeys(layers, lowest)
    if not layers or trials.error(narrowest) <= bound:
        return narrowest
    precisions = ladder(lowest)
    affordable = int(seconds / (time.monotonic() - start) / (len(precisions) - 1))
    count = min(len(layers), max(affordable, _FEWEST_GROUPS))
    groups = [tuple(part.tolist()) for part in np.array_split(layers, count)]
    latencies_s = {precision: trials.latencies_s(precision) for precision in precisions}

    def option(group: Group, precision: str) -> _Option:
        loss = 0 if precision == "float32" else trials.loss(dict.fromkeys(group, precision))
        latency_s = sum(latencies_s[precision][layer] for layer in group)
        return _Option(precision, min(loss, _LARGEST_LOSS) ** 2, latency_s)

    mixes = list(_widenings({group: [option(group, p) for p in precisions] for group in groups}))
    first = bisect.bisect_left(
        mixes, True, hi=len(mixes) - 1, key=lambda x: trials.error(x) <= bound
    )
    return mixes[first]


def _widenings(options: dict[Group, list[_Option]]) -> Iterator[Precisions]:
    """Mixes from the fastest to float32 alone. A group's first option is its present one."""
    for own in options.values():
        del own[: min(range(len(own)), key=lambda n: (own[n].latency_s, -n))]

    def worth(move: tuple[Group, int]) -> float:
        now, then = options[move[0]][0], options[move[0]][move[1]]
        lost_s = max(then.latency_s - now.latency_s, _LEAST_TIME_S)
        return (now.squared_loss - then.squared_loss) / lost_s

    while True:
        yield {layer: own[0].precision for group, own in options.items() for layer in group}
        if not (moves := [(g, n) for g, own in options.items() for n in range(1, len(own))]):
            return
        group, step = max(moves, key=worth)
        del options[group][:step]
