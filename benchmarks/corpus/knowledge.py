"""Trains the shipped knowledge bases on the corpus, platform after platform."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence

from benchmarks.corpus import files
from crosstune.files import replacing
from crosstune.knowledge import adaptation
from crosstune.knowledge.base import SHIPPED
from crosstune.learn import evaluation, sampling, training, weights
from crosstune.learn.models.mamba import mamba
from crosstune.learn.transfer.methods import TransferSetup
from crosstune.learn.weights import TrainedModel
from crosstune.records.types import Device, Exemplar, Record

STEPS = 6000  # On the first platform, with all its records.
GPU_STEPS = 1000  # In its place for a GPU, which has a tenth of the records.
LATER_STEPS, LATER_SHARE = 1500, 0.7
REVIEW_STEPS = 3000  # On all the records, to bring back what a long chain of CKD forgets.

Platforms = Mapping[Device, Sequence[Record]]


def winners(records: Sequence[Record]) -> list[Exemplar]:
    fastest = (min(group, key=lambda r: r.cost) for group in evaluation.rankable(records))
    return [Exemplar(record.kernel, record.device, record.candidate) for record in fastest]


def chosen(known: TrainedModel, records: Sequence[Record], share: float) -> list[Record]:
    proxy_model = known.model.copy(0, adaptation.LR_SCALE)
    return sampling.from_log(
        records, share, sampler="rdu", proxy_model=proxy_model, seed=0, cold_start=False
    )


def total_steps(platforms: int) -> int:
    """Of a CPUs' knowledge base."""
    return STEPS + (LATER_STEPS * (platforms - 1) + REVIEW_STEPS if platforms > 1 else 0)


def chained(platforms: Platforms) -> TrainedModel:
    first, *later = platforms.values()
    model = training.train(mamba(), first, STEPS if first[0].device.kind == "cpu" else GPU_STEPS)
    known = TrainedModel(
        model, devices=(), kernels=frozenset(), exemplars=tuple(winners(first))
    ).updated(model, first)
    for records in later:
        setup = TransferSetup(chosen(known, records, LATER_SHARE), steps=LATER_STEPS)
        known = adaptation.adapt(known, "ckd", setup)
        known = adaptation.with_winners(known, winners(records))
    return known


def reviewed(known: TrainedModel, platforms: Platforms) -> TrainedModel:
    if len(platforms) > 1:
        everything = [record for records in platforms.values() for record in records]
        model = training.train(known.model.copy(0, adaptation.LR_SCALE), everything, REVIEW_STEPS)
        known = known.updated(model, everything)
    known.model.network.trunk.clamp_devices(platforms)
    return dataclasses.replace(known, origin=weights.checksum(known.model.state()[1]))


def build(platforms: Platforms) -> TrainedModel:
    return reviewed(chained(platforms), platforms)


if __name__ == "__main__":
    for kind in sys.argv[1:] or files.FOLDERS:
        content = weights.to_bytes(build(files.read(files.FOLDERS[kind])))
        with replacing(SHIPPED[kind]) as file:
            file.write(content)
        print(f"Wrote {SHIPPED[kind]}: {len(content):,} bytes.")
