"""Trains the shipped knowledge bases on the corpus, but for its validation kernels."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from benchmarks.corpus import files
from crosstune.files import replacing
from crosstune.knowledge.base import SHIPPED
from crosstune.learn import evaluation, weights
from crosstune.learn.lists import grouped
from crosstune.learn.models.mamba import mamba
from crosstune.learn.models.neural import NeuralCostModel
from crosstune.learn.transfer import ckd
from crosstune.learn.weights import TrainedModel
from crosstune.records.speeds import Speeds
from crosstune.records.types import Device, Exemplar, Record
from crosstune.space.candidates import with_todays_features

STEPS = {"cpu": 9000, "gpu": 1000}
_BATCH = 256  # A step of four times the usual takes twice as long.
_JITTER = 0.15  # About as much as two probings of a shared machine differ.

Platforms = Mapping[Device, Sequence[Record]]


def winners(records: Sequence[Record]) -> list[Exemplar]:
    fastest = (min(group, key=lambda r: r.cost) for group in evaluation.rankable(records))
    return [Exemplar(record.kernel, record.device, record.candidate) for record in fastest]


def training_records(platforms: Platforms) -> list[Record]:
    """Each kernel is described as after another probing, or a model would learn the noise."""
    rng, records = np.random.default_rng(0), []
    for device, own in platforms.items():
        for group in grouped(files.split(own)[0]):
            factors = rng.lognormal(0, _JITTER, len(Speeds._fields))
            speeds = device.speeds and Speeds(*(factors * device.speeds).tolist())
            records += with_todays_features(group, dataclasses.replace(device, speeds=speeds))
    return records


def build(
    records: Sequence[Record],
    devices: Sequence[Device],
    steps: int = 0,
    make: Callable[[], NeuralCostModel] = mamba,
) -> TrainedModel:
    """All the platforms are learnt at once, as their records are all at hand."""
    model, steps = make(), steps or STEPS[devices[0].kind]
    usual, model.recipe = model.recipe, dataclasses.replace(model.recipe, batch=_BATCH)
    model.train(records, steps)
    model.recipe = usual
    ckd.consolidate(model, records, steps)
    model.devices = {device.key: device for device in devices}
    model.network.trunk.clamp_devices(devices)
    origin = weights.checksum(model.state()[1])
    known = TrainedModel(model, (), frozenset(), tuple(winners(records)), origin)
    return known.updated(model, records)


if __name__ == "__main__":
    for kind in sys.argv[1:] or files.FOLDERS:
        corpus = files.read(files.FOLDERS[kind])
        content = weights.to_bytes(build(training_records(corpus), list(corpus)))
        with replacing(SHIPPED[kind]) as file:
            file.write(content)
        print(f"Wrote {SHIPPED[kind]}: {len(content):,} bytes.")
