"""Checks on what a log's JSON holds. Each raises ValueError, which makes the line unreadable."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from crosstune.kernel.types import Shape
from crosstune.records.types import Candidate

_FAILURE_COST = 1e9  # Both tuners write 1e10 for a failed trial.


def whole(value: Any) -> int:
    """An integer; 0 for null, which stands for an extent that is not known."""
    if value is None:
        return 0
    if not isinstance(value, int) or abs(value) >= 1 << 62:
        raise ValueError(f"{str(value)[:20]!r} is not a whole number")
    return int(value)


def wholes(values: Any) -> Shape:
    if not isinstance(values, list | tuple):
        raise ValueError("a list of whole numbers is missing")
    return tuple(map(whole, values))


def timings(costs: Any) -> tuple[float, ...]:
    """The measured seconds; none if the trial failed or nothing was measured."""
    if costs is None:
        return ()
    if not isinstance(costs, list) or not all(type(c) in (int, float) and c >= 0 for c in costs):
        raise ValueError("its costs are not times")
    return tuple(map(float, costs)) if all(0 < cost < _FAILURE_COST for cost in costs) else ()


def foreign_candidate(tuner: str, program: Any) -> Candidate:
    """It tells programs apart, but no sketch of ours can build it."""
    digest = hashlib.blake2b(json.dumps(program).encode(), digest_size=7).digest()
    return Candidate(tuner, 0, (("program", int.from_bytes(digest)),))
