"""Which of a model's nodes ONNX Runtime runs, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .artifact import GRAPH, ArtifactReader


@dataclass(frozen=True)
class HandedOver:
    reason: str
    operators: dict[str, int]  # How many nodes of each.
    nodes: tuple[str, ...]  # Each one's name, or else its first result's.
    share: float  # Of a run's time.


FALLBACK = HandedOver(
    "the whole model was slower natively, and runs so only without onnxruntime", {}, (), 1.0
)


def by_reason(
    parts: Sequence[Mapping[str, Any]], shares: Sequence[float] | None = None
) -> tuple[HandedOver, ...]:
    """Groups the nodes of a manifest's parts. `shares` replace the parts' stored shares of time."""
    found: dict[str, HandedOver] = {}
    for part, share in zip(parts, shares or [x["share"] for x in parts], strict=True):
        for group in part["handed_over"]:
            old = found.get(reason := group["reason"], HandedOver(reason, {}, (), 0.0))
            operators = dict((Counter(old.operators) + Counter(group["operators"])).most_common())
            nodes = (*old.nodes, *group["nodes"])
            found[reason] = HandedOver(reason, operators, nodes, old.share + share * group["share"])
    return tuple(sorted(found.values(), key=lambda group: -group.share))


def native_share(
    parts: Sequence[Mapping[str, Any]], shares: Sequence[float] | None = None
) -> float:
    pairs = zip(parts, shares or [x["share"] for x in parts], strict=True)
    return float(sum(share for part, share in pairs if part["native"]))


def as_tuned(artifact: ArtifactReader) -> tuple[float, tuple[HandedOver, ...]]:
    """Returns the share of time in native code, and ONNX Runtime's nodes, as `tune` found them."""
    if artifact.parts:
        return native_share(artifact.parts), by_reason(artifact.parts)
    return (0.0, (FALLBACK,)) if artifact.has(GRAPH) else (1.0, ())
