"""The cost models on stored timings of the test networks: ranking, and the search in replay."""

from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.corpus import files
from benchmarks.tuning import arms, pools, replay, rivals
from crosstune.knowledge.base import shipped
from crosstune.learn import evaluation
from crosstune.learn.models.mamba import mamba
from crosstune.learn.models.random_model import RandomCostModel
from crosstune.records.types import Record

SEEDS = range(5)
TRIALS_PER_KERNEL = 24

_TRAININGS = range(3)  # Of each form of the Mamba model, which differ by little.


def accuracy(model, groups: Sequence[Sequence[Record]]) -> list[float]:
    result = evaluation.evaluate(model, groups)
    return [result.top1, result.top5, result.pairwise]


def ranking() -> dict:
    stored = pools.load()
    models = {x: [rivals.trained(x, "ours", n)[0] for n in _TRAININGS] for x in rivals.MAMBAS}
    models |= {x: [rivals.trained(x, rivals.best_recipe(x))[0]] for x in rivals.BASELINES}
    models |= {"estimate": [mamba()], "random": [RandomCostModel(n) for n in SEEDS]}
    models["shipped"] = [shipped().model]
    drawn = list(stored.drawn.values())
    return {
        "platform": files.title(stored.device),
        "kernels": len(drawn),
        "models": {
            name: np.mean([accuracy(model, drawn) for model in own], 0).tolist()
            for name, own in models.items()
        },
        "recipes": {
            name: {x: rivals.trained(name, x)[1] for x in rivals.RECIPES}
            for name in rivals.BASELINES
        },
    }


def curves(make: Callable[[int], arms.Arm]) -> dict:
    """By network and seed."""
    stored = pools.load()
    return {
        name: [
            replay.curve(make(n), kernels, stored.records, TRIALS_PER_KERNEL * len(kernels), n)
            for n in SEEDS
        ]
        for name, kernels in stored.networks.items()
    }


def replayed(name: str) -> dict:
    found = curves(lambda seed: arms.make(name, seed))
    return {"platform": files.title(pools.load().device), "curves": found}
