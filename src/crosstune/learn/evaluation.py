"""A cost model's accuracy on stored records, beside a random ranker's."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from crosstune.learn.lists import grouped
from crosstune.learn.metrics import pairwise_accuracy, top_k
from crosstune.learn.model import CostModel
from crosstune.learn.models.random_model import RandomCostModel
from crosstune.records.types import Record, Status

# A search's first valid trials of a kernel are random, and its later ones are mostly good.
RANDOM_START = 64
_RANDOM_DRAWS = 200


@dataclass(frozen=True)
class Accuracy:
    """Means over kernels."""

    top1: float
    top5: float
    pairwise: float


@dataclass(frozen=True)
class Evaluation(Accuracy):
    random: Accuracy


def rankable(records: Iterable[Record]) -> list[list[Record]]:
    """The valid records of each kernel and device, in order, where they differ in cost."""
    groups = grouped(record for record in records if record.status is Status.OK)
    return [group for group in groups if len({record.cost for record in group}) > 1]


def evaluate(model: CostModel, groups: Sequence[Sequence[Record]]) -> Evaluation:
    """`groups` come from `rankable`, and there must be one."""
    ours, theirs, random_model = [], [], RandomCostModel()
    for group in groups:
        features, costs = [r.features for r in group], [r.cost for r in group]
        scores = model.score(features)
        ours.append(
            (top_k(scores, costs, 1), top_k(scores, costs, 5), pairwise_accuracy(scores, costs))
        )
        for _ in range(_RANDOM_DRAWS):
            scores = random_model.score(features)
            theirs.append((top_k(scores, costs, 1), top_k(scores, costs, 5)))
    top1, top5, pairwise = map(statistics.fmean, zip(*ours, strict=True))
    random_top1, random_top5 = map(statistics.fmean, zip(*theirs, strict=True))
    # A random ranker orders any pair rightly half of the time.
    return Evaluation(top1, top5, pairwise, Accuracy(random_top1, random_top5, 0.5))
