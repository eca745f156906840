"""Whole courses of training, after which a model can be saved, and can meet another device."""

from collections.abc import Sequence
from typing import TypeVar

from crosstune.learn.model import Learner, OnProgress, unwatched
from crosstune.learn.models.neural import NeuralCostModel
from crosstune.learn.transfer import ckd
from crosstune.learn.transfer.methods import METHODS, Lesson
from crosstune.records.types import Record

STEPS = 3000

_Model = TypeVar("_Model", bound=Learner)


def adapting_steps(steps: int = STEPS) -> int:
    return steps // 2


def train(
    model: _Model, records: Sequence[Record], steps: int, on_progress: OnProgress = unwatched
) -> _Model:
    model.train(records, steps, on_progress)
    if isinstance(model, NeuralCostModel):
        ckd.consolidate(model, records, steps)
    return model


def adapt(source: NeuralCostModel, method: str, lesson: Lesson) -> NeuralCostModel:
    model = METHODS[method](source, lesson)
    ckd.consolidate(model, lesson.sample, lesson.steps)
    return model
