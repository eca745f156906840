"""Groups a model's nodes into pieces that run in turn, natively or in ONNX Runtime."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crosstune.partition.assignment import Assignment
from crosstune.partition.graph_files import WholeGraph

# A native piece costs seconds to tune, and tens of microseconds to enter and leave.
_LEAST_SHARE, _LEAST_S, _MOST_NATIVE = 0.04, 1e-4, 6
TOO_SMALL = "it lies among too little work to pay for a crossing"


class Piece(NamedTuple):
    nodes: tuple[int, ...]
    reasons: Mapping[int, str]  # For each node, if it is ONNX Runtime's.

    @property
    def is_native(self) -> bool:
        return bool(self.nodes) and not self.reasons


def cut(whole: WholeGraph, assignment: Assignment, times_s: Sequence[float]) -> list[Piece]:
    """Each node is in the first piece of its kind that has its inputs, unless that is small."""
    stages, ready = defaultdict(list), dict[str, int]()
    for number, node in enumerate(whole.nodes):
        stage = max((ready.get(name, 0) for name in whole.reads[number]), default=0)
        if number not in assignment.copied:
            stage += (stage + (number in assignment.reasons)) % 2  # The odd ones are not native.
            stages[stage].append(number)
        ready.update(dict.fromkeys(node.output, stage))
    pieces = [
        Piece(tuple(nodes), {n: assignment.reasons[n] for n in nodes if stage % 2})
        for stage, nodes in sorted(stages.items())
    ]
    costs_s = {x.nodes: sum(times_s[n] for n in x.nodes) for x in pieces}
    least_s = max(_LEAST_S, _LEAST_SHARE * sum(costs_s.values()))
    natives = sorted((x for x in pieces if x.is_native), key=lambda x: -costs_s[x.nodes])
    for rank, piece in enumerate(natives):
        if rank >= _MOST_NATIVE or costs_s[piece.nodes] < least_s:
            pieces = handed_over(pieces, piece, TOO_SMALL)
    return pieces or [Piece((), {})]


def handed_over(pieces: Sequence[Piece], piece: Piece, reason: str) -> list[Piece]:
    """That piece joins its neighbours."""
    changed = (Piece(x.nodes, dict.fromkeys(x.nodes, reason)) if x == piece else x for x in pieces)
    merged = []
    for is_native, group in itertools.groupby(changed, lambda x: x.is_native):
        run = list(group)
        reasons = dict(sorted(pair for x in run for pair in x.reasons.items()))
        merged += run if is_native else [Piece(tuple(reasons), reasons)]
    return merged


def crossings(whole: WholeGraph, pieces: Sequence[Piece]) -> list[list[str]]:
    """What each piece has to give: what later ones read, and the model's outputs.

    An output that no piece makes, such as a constant, is given by the last.
    """
    homes = {node: number for number, piece in enumerate(pieces) for node in piece.nodes}
    owners = {name: homes[node] for name, node in whole.makers.items() if node in homes}
    fed = {x.name for x in whole.source.inputs}
    last = len(pieces) - 1
    outputs: list[dict[str, None]] = [{} for _ in pieces]
    for name in (x for x in whole.source.output_names if x not in fed):
        outputs[owners.get(name, last)][name] = None
    for number in reversed(range(len(pieces))):
        earlier = {name: n for name, n in owners.items() if n < number}
        for node in whole.behind(list(outputs[number]), earlier):
            for name in (x for x in whole.reads[node] if x in earlier):
                outputs[earlier[name]][name] = None
    return [sorted(own, key=lambda name: (whole.makers.get(name, -1), name)) for own in outputs]
