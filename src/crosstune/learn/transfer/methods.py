"""The ways to teach a trained model a new device, by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from crosstune.learn.model import OnProgress, unwatched
from crosstune.learn.models.neural import NeuralCostModel
from crosstune.learn.transfer import ckd, moses
from crosstune.records.types import Record


@dataclass(frozen=True)
class Lesson:
    sample: Sequence[Record]  # Of the new device.
    steps: int
    seed: int = 0
    earlier: Sequence[Record] = ()  # Of the model's own devices. Only `mtl` reads them.
    on_progress: OnProgress = unwatched
    recall: ckd.Recall = field(default_factory=ckd.Recall)  # Only `ckd` reads it.


def _ckd(source: NeuralCostModel, lesson: Lesson) -> NeuralCostModel:
    base = source.copy(lesson.seed)
    ckd.learn(base, lesson.sample, lesson.steps, lesson.on_progress, lesson.recall)
    return base


def _moses(source: NeuralCostModel, lesson: Lesson) -> NeuralCostModel:
    model = source.copy(lesson.seed)
    moses.learn(model, lesson.sample, lesson.steps, lesson.on_progress)
    return model


def _mtl(source: NeuralCostModel, lesson: Lesson) -> NeuralCostModel:
    """MTL-TLP's method, on any trunk: a head for the new device, trained beside the old ones."""
    model = source.copy(lesson.seed)
    for device in {record.device for record in lesson.sample}:
        model.network.add_head(device.key)
    records = [*lesson.earlier, *lesson.sample]
    model.train(records, lesson.steps, lesson.on_progress)
    return model


def _finetune(source: NeuralCostModel, lesson: Lesson) -> NeuralCostModel:
    model = source.copy(lesson.seed)
    model.train(lesson.sample, lesson.steps, lesson.on_progress)
    return model


def _scratch(source: NeuralCostModel, lesson: Lesson) -> NeuralCostModel:
    model = source.untrained(lesson.seed, pace=1)  # It has nothing to keep.
    model.train(lesson.sample, lesson.steps, lesson.on_progress)
    return model


# Each leaves its source as it was.
METHODS: dict[str, Callable[[NeuralCostModel, Lesson], NeuralCostModel]] = {
    "ckd": _ckd,
    "moses": _moses,
    "mtl": _mtl,
    "finetune": _finetune,
    "scratch": _scratch,
}
