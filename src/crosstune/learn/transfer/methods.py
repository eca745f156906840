"""The ways to transfer a trained model to a new device, by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field

from crosstune.learn.model import OnProgress, ignore_progress
from crosstune.learn.models.neural import NeuralCostModel
from crosstune.learn.transfer import ckd, moses
from crosstune.records.types import Record


@dataclass(frozen=True)
class TransferSetup:
    sample: Sequence[Record]  # Of the new device.
    _: KW_ONLY
    steps: int
    seed: int = 0
    earlier: Sequence[Record] = ()  # Of the model's own devices. Only `mtl` reads them.
    on_progress: OnProgress = ignore_progress
    retention: ckd.Retention = field(default_factory=ckd.Retention)  # Only `ckd` reads it.


def _ckd(source: NeuralCostModel, setup: TransferSetup) -> NeuralCostModel:
    base = source.copy(setup.seed)
    ckd.learn(base, setup.sample, setup.steps, setup.on_progress, setup.retention)
    return base


def _moses(source: NeuralCostModel, setup: TransferSetup) -> NeuralCostModel:
    model = source.copy(setup.seed)
    moses.learn(model, setup.sample, setup.steps, setup.on_progress)
    return model


def _mtl(source: NeuralCostModel, setup: TransferSetup) -> NeuralCostModel:
    """MTL-TLP's method, on any trunk: a head for the new device, trained beside the old ones."""
    model = source.copy(setup.seed)
    for device in {record.device for record in setup.sample}:
        model.network.add_head(device.key)
    records = [*setup.earlier, *setup.sample]
    model.train(records, setup.steps, setup.on_progress)
    return model


def _finetune(source: NeuralCostModel, setup: TransferSetup) -> NeuralCostModel:
    model = source.copy(setup.seed)
    model.train(setup.sample, setup.steps, setup.on_progress)
    return model


def _scratch(source: NeuralCostModel, setup: TransferSetup) -> NeuralCostModel:
    model = source.untrained(setup.seed, lr_scale=1)  # It has nothing to keep.
    model.train(setup.sample, setup.steps, setup.on_progress)
    return model


# Each leaves its source as it was.
METHODS: dict[str, Callable[[NeuralCostModel, TransferSetup], NeuralCostModel]] = {
    "ckd": _ckd,
    "moses": _moses,
    "mtl": _mtl,
    "finetune": _finetune,
    "scratch": _scratch,
}
