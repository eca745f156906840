"""A search among stored trials, which needs no hardware and has no noise."""

from collections.abc import Sequence

import numpy as np

from crosstune.learn.model import CostModel
from crosstune.records.types import Record

_NEAR_BEST = 1.03
_FIRST_BATCH = 4
_STEPS_PER_ROUND = 14


def trials_to_best(
    model: CostModel, pools: Sequence[Sequence[Record]], rng: np.random.Generator
) -> list[int]:
    """For each kernel's pool, the trials until one is within 3% of the pool's best.

    As in a real search, the kernels share the model, and it learns from each round. A round takes
    the best scored of the untried, and grows with the trials made, to keep the rounds few.
    """
    goals = [_NEAR_BEST * min(record.cost for record in pool) for pool in pools]
    # Shuffled, since a log's order gives its timings away.
    untried = {n: [pool[at] for at in rng.permutation(len(pool))] for n, pool in enumerate(pools)}
    trials, paid = [0] * len(pools), []
    while True:
        for number, pool in list(untried.items()):
            order = np.argsort(-model.score([record.features for record in pool]), kind="stable")
            batch = max(_FIRST_BATCH, trials[number] // 2)
            untried[number] = [pool[at] for at in order[batch:]]
            for at in order[:batch]:
                paid.append(pool[at])
                trials[number] += 1
                if pool[at].cost <= goals[number]:
                    del untried[number]
                    break
        if not untried:
            return trials
        model.fit(paid, _STEPS_PER_ROUND)
