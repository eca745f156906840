"""The cost models that are compared, each trained as well as it can be on the same records.

Those are the corpus's records of the pools' platform. A baseline tries every recipe, and keeps the
one that ranks the validation kernels best.
"""

import functools
import json

import numpy as np
from torch import nn

from benchmarks import results
from benchmarks.corpus import files
from benchmarks.tuning import pools
from benchmarks.tuning.lowering import KeptFeatures
from crosstune.knowledge.adaptation import LR_SCALE
from crosstune.learn import evaluation
from crosstune.learn.models.mamba import mamba
from crosstune.learn.models.neural import PUBLISHED, NeuralCostModel, Recipe
from crosstune.learn.models.tenset import tenset_mlp
from crosstune.learn.models.tlp import tlp

BASELINES = "tenset-mlp", "tenset-mlp+estimate", "tlp", "tlp+estimate"
MAMBAS = "mamba", "mamba-no-block"
RECIPES = {
    "published": PUBLISHED,
    "ours": Recipe(),
    "ours, at the published rate": Recipe(learning_rate=PUBLISHED.learning_rate),
}

_DRAWS = 64 * 4000  # Of records in training, whatever the batch.
_lowered = functools.cache(KeptFeatures)


def _untrained(name: str, recipe: str, seed: int) -> NeuralCostModel:
    kind, has_estimate = name.removesuffix("+estimate"), name.endswith("+estimate")
    if kind == "tenset-mlp":
        return tenset_mlp(seed, _lowered(), RECIPES[recipe], use_estimate=has_estimate)
    if kind == "tlp":
        return tlp(seed, RECIPES[recipe], use_estimate=has_estimate)
    model = mamba(seed)
    if name == "mamba-no-block":
        model.network.trunk.block = nn.Identity()
    return model


def trained(name: str, recipe: str, seed: int = 0) -> tuple[NeuralCostModel, float]:
    """And its pairwise accuracy on the validation kernels. It is kept."""
    model = _untrained(name, recipe, seed)
    path = results.WORK / f"{name} {recipe} {seed} {files.checksum()}.npz"
    if not path.exists():
        own, held = files.split(pools.platform()[1])
        model.train(own, _DRAWS // model.recipe.batch)
        layout, arrays = model.state()
        accuracy = evaluation.evaluate(model, evaluation.rankable(held)).pairwise
        np.savez(path, about=json.dumps([layout, accuracy]), **arrays)
    arrays = dict(np.load(path))
    layout, accuracy = json.loads(arrays.pop("about").item())
    model.restore(layout, arrays)
    return model, accuracy


@functools.cache
def best_recipe(name: str) -> str:
    return max(RECIPES, key=lambda x: trained(name, x)[1]) if name in BASELINES else "ours"


def for_search(name: str, seed: int) -> NeuralCostModel:
    """Each goes on learning at the share of its rate that the product's model does."""
    return trained(name, best_recipe(name))[0].copy(seed, LR_SCALE)
