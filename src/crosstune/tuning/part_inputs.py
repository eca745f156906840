"""The feeds that a model in parts chooses its precisions on, and is checked on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from crosstune.check.bounded import CHOOSING, HELD_BACK, BoundedCases
from crosstune.check.cases import GIVEN, TEXT, Cases
from crosstune.check.reference import Feed
from crosstune.frontend.ranges import Point
from crosstune.partition.layout import Layout
from crosstune.tuning import calibration

GENERATED = "generated inputs"
_FLOPS_PER_S = 5e10  # Roughly ONNX Runtime's. Only a run's time is known of such a model.


class Feeds(NamedTuple):
    checking: Sequence[Feed]
    are_real: bool = False  # Whether the ones for checking are.
    choosing: Sequence[Feed] = ()
    choosing_kind: str = GENERATED
    at_other_sizes: Sequence[Sequence[Feed]] = ()


def bounded_feeds(
    layout: Layout, traced: Sequence[Feed], given: Sequence[Feed], real: Sequence[Feed], seed: int
) -> Feeds:
    """Returns those below float32. `traced` start with the `given` ones, and go on generated."""
    source, generated = layout.whole.source, traced[len(given) :]
    inputs = BoundedCases(source, seed, layout.threads)
    choosing, checking = calibration.split(real, given)
    kind, users = GIVEN, checking
    if not choosing:
        choosing, kind = _inputs_of(inputs.on_text(CHOOSING)), TEXT
    if not choosing:
        choosing, kind = list(generated[1::2]), GENERATED
    checking = checking or _inputs_of(inputs.on_text(HELD_BACK))
    feeds = Feeds(checking or generated[::2], bool(checking), choosing, kind)
    if not source.ranges or not all(x.is_numeric for x in source.inputs):
        return feeds
    traced_size = sum(layout.trace.feeds[0][x.name].size for x in source.inputs)

    def flops(point: Point) -> int:
        size = sum(math.prod(x.shape) for x in source.at(point).inputs)
        return int(_FLOPS_PER_S * layout.trace.runs_s[0] * size / max(traced_size, 1))

    sized = inputs.at_other_sizes(users, flops, must_run=False)
    return feeds._replace(at_other_sizes=[_inputs_of(cases) for _, cases in sized])


def _inputs_of(cases: Cases | None) -> list[Feed]:
    return [case.inputs for case in cases.cases] if cases else []
