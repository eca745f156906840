"""Full training runs, after which a model can be saved or transferred to another device."""

from collections.abc import Sequence
from typing import TypeVar

from crosstune.learn.model import Learner, OnProgress, ignore_progress
from crosstune.learn.models.neural import NeuralCostModel
from crosstune.learn.transfer import ckd
from crosstune.learn.transfer.methods import METHODS, TransferSetup
from crosstune.records.types import Record

STEPS = 3000

_Model = TypeVar("_Model", bound=Learner)


def transfer_steps(steps: int = STEPS) -> int:
    return steps // 2


def train(
    model: _Model, records: Sequence[Record], steps: int, on_progress: OnProgress = ignore_progress
) -> _Model:
    model.train(records, steps, on_progress)
    if isinstance(model, NeuralCostModel):
        ckd.consolidate(model, records, steps)
    return model


def transfer(source: NeuralCostModel, method: str, setup: TransferSetup) -> NeuralCostModel:
    model = METHODS[method](source, setup)
    ckd.consolidate(model, setup.sample, setup.steps)
    return model
