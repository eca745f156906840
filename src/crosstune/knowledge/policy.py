"""A run's search policy: the cost model that `--cost-model` names, and the first choices.

What loads torch is imported only where it is needed.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from crosstune.errors import UsageError
from crosstune.knowledge.base import KnowledgeBase
from crosstune.learn import weights
from crosstune.learn.model import CostModel, Lowering
from crosstune.learn.models.random_model import RandomCostModel
from crosstune.search.initialisers import Initialiser, WarmStart, by_estimate


class SearchPolicy(NamedTuple):
    model: CostModel
    initialiser: Initialiser = by_estimate


def open_policy(
    name_or_file: str,
    knowledge: KnowledgeBase,
    budget_s: float,
    seed: int,
    lowering: Lowering,
    searches: bool,
) -> SearchPolicy:
    """`mamba` is the knowledge base. Any other model's name gives it untrained."""
    if name_or_file == "mamba":
        if not searches and (frozen := knowledge.frozen()):
            return SearchPolicy(frozen.model, WarmStart(*frozen))
        return trained_policy(knowledge.open(budget_s), seed, knowledge.kind)
    knowledge.learns = False
    if name_or_file == "random":
        return SearchPolicy(RandomCostModel(seed))
    return _other_policy(name_or_file, knowledge.kind, seed, lowering)


def _other_policy(name_or_file: str, kind: str, seed: int, lowering: Lowering) -> SearchPolicy:
    from crosstune.learn.models import catalogue

    if name_or_file in catalogue.LEARNERS:
        policy = SearchPolicy(catalogue.create(name_or_file, seed, lowering))
    elif Path(name_or_file).exists():
        policy = trained_policy(weights.load(Path(name_or_file), seed, lowering), seed, kind)
    else:
        raise UsageError(
            f"{name_or_file}: there is no such cost model or file. Use "
            f"{', '.join(catalogue.LEARNERS)}, random, or a file that `crosstune train` wrote."
        )
    if kind != "cpu" and getattr(policy.model, "name", "") in catalogue.READ_PROGRAMS:
        raise UsageError(f"{name_or_file} reads a CPU's programs. For a GPU, use mamba or tlp.")
    return policy


def trained_policy(trained: weights.TrainedModel, seed: int, kind: str) -> SearchPolicy:
    """A model makes the first choices if it knows this kind of device, and lowers no program."""
    from crosstune.knowledge.adaptation import LR_SCALE
    from crosstune.learn.models import catalogue
    from crosstune.learn.models.neural import NeuralCostModel

    model = trained.model
    if not isinstance(model, NeuralCostModel) or model.name in catalogue.READ_PROGRAMS:
        return SearchPolicy(model)
    if not any(device.kind == kind for device in model.devices.values()):
        return SearchPolicy(model)
    model = model.copy(seed, LR_SCALE)
    return SearchPolicy(model, WarmStart(model, trained.exemplars))
