"""The tuners that are compared. All search one space."""

import random
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import results
from benchmarks.corpus import files, knowledge
from benchmarks.tuning.lowering import KeptFeatures
from crosstune.files import replacing
from crosstune.knowledge.adaptation import LR_SCALE
from crosstune.knowledge.base import shipped
from crosstune.learn import weights
from crosstune.learn.model import CostModel, Lowering
from crosstune.learn.models import catalogue
from crosstune.learn.models.mamba import mamba
from crosstune.learn.models.random_model import RandomCostModel
from crosstune.search import proposals
from crosstune.search.initialisers import Initialiser, WarmStart
from crosstune.search.tuner import Tuner

# With only the cost model swapped, and with one part of the product turned off.
COST_MODELS = ("mamba", "tenset-mlp", "tlp", "random")
ABLATIONS = ("no-seeding", "no-pretraining", "no-loop")

_STOCK_BATCH = 64


def _blind(space):
    return [space.sample(random.Random(0))]


class StockLoop(Tuner):
    """As MetaSchedule's: 64 trials at a time, to every kernel before any gets more, no descent."""

    def _allocate_trials(self):
        tasks = [task for task in self.tasks.values() if not task.exhausted]
        task = max(tasks, key=lambda task: (not task.trials, task.expected_gain_s()))
        return Counter({task: min(_STOCK_BATCH, self.trials_left())})

    def _propose(self, task, model, count, late):
        picks = proposals.evolve(task, model, count, self._rng)
        task.exhausted |= not picks
        return picks


class Arm(NamedTuple):
    """By default a kernel starts from a random program, and every trial is the model's pick."""

    model: CostModel
    initialiser: Initialiser = _blind
    times_first_choices: bool = False
    tuner: Callable[..., Tuner] = Tuner


def pretrained(name: str, seed: int, lowering: Lowering) -> CostModel:
    """On the whole corpus, for as many steps as the knowledge base has had. It is kept."""
    path = results.WORK / f"{name}-{files.checksum()}.safetensors"
    if not path.exists():
        kept = KeptFeatures()
        platforms, model = files.read(), catalogue.create(name, 0, kept)
        records = [record for own in platforms.values() for record in own]
        with kept:
            if name in catalogue.READ_PROGRAMS:
                kept([record.features for record in records])
            model.train(records, knowledge.total_steps(len(platforms)))
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(
                weights.to_bytes(weights.TrainedModel(model, devices=(), kernels=frozenset()))
            )
    return weights.load(path, seed, lowering).model


def make(name: str, seed: int, lowering: Lowering | None = None) -> Arm:
    if name == "random":
        return Arm(RandomCostModel(seed))
    if name in ("tenset-mlp", "tlp"):
        return Arm(pretrained(name, seed, lowering))
    known = shipped()
    model = mamba(seed) if name == "no-pretraining" else known.model.copy(seed, LR_SCALE)
    if name == "mamba":
        return Arm(model)
    initialiser = WarmStart(model, () if name == "no-seeding" else known.exemplars)
    if name == "no-loop":
        return Arm(model, initialiser, tuner=StockLoop)
    return Arm(model, initialiser, times_first_choices=True)
