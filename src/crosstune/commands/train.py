"""`train`: a new cost model from stored records."""

from __future__ import annotations

from collections.abc import Sequence

from crosstune.commands.training_data import (
    Sampling,
    TrainResult,
    readable_records,
    sample_records,
    save_model,
)
from crosstune.commands.validation import check_choice
from crosstune.compiler.lowered import LoweredFeatures
from crosstune.learn import training
from crosstune.learn.model import OnProgress
from crosstune.learn.models import catalogue
from crosstune.records.store import Store
from crosstune.tuning.protected_files import open_destination


def train(
    device_names: Sequence[str],
    out: str,
    cost_model: str,
    choice: Sampling,
    on_progress: OnProgress,
) -> TrainResult:
    check_choice("cost model to train", cost_model, catalogue.LEARNERS)
    destination = open_destination(out, is_cost_model=True)
    with Store() as store, LoweredFeatures() as lowered:
        model, proxy_model = (catalogue.create(cost_model, choice.seed, lowered) for _ in range(2))
        records = readable_records(store, device_names, model, lowered)
        sample, on_progress = sample_records(
            records, choice, proxy_model, lowered, on_progress, cold_start=True
        )
        training.train(model, sample, training.STEPS, on_progress)
    return save_model(destination, model, sample)
