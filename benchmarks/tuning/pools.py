"""Stored timings of the test networks' kernels, for judging rankers and for replay.

No shipped model is trained on them. Each kernel has up to 256 random candidates, and then some that
a search from nothing found. The contenders are timed three times, and the middle timing is kept.
"""

import functools
import json
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks import results
from benchmarks.cases import CASES
from benchmarks.corpus import files
from crosstune.frontend.importer import import_network
from crosstune.frontend.source import open_model
from crosstune.kernel.types import Kernel
from crosstune.learn.lists import grouped
from crosstune.learn.models.mamba import mamba
from crosstune.measure.host import host_device
from crosstune.records import parquet
from crosstune.records.store import Store
from crosstune.records.types import Candidate, Device, Record, Status
from crosstune.search import proposals
from crosstune.search.tuner import TRAINING_STEPS, Tuner
from crosstune.sites.runner import LiveRunner
from crosstune.space.candidates import with_todays_features

FOLDER = results.FOLDER / "pools"
NETWORKS = ("resnet18", "resnet50", "mobilenetv2", "bert-tiny")
RANDOM = 256

_SEARCHED, _VISIT, _BATCH = 48, 12, 64
_TIMINGS, _CONTENDER = 3, 1.4  # For candidates within this multiple of the best.


class Pools(NamedTuple):
    device: Device
    networks: dict[str, dict[Kernel, int]]  # Each kernel's calls.
    records: dict[Kernel, list[Record]]  # The valid ones, random first.
    drawn: dict[Kernel, list[Record]]  # The random ones, where there are 256.


@functools.cache
def platform() -> tuple[Device, list[Record]]:
    """The pools' own, and the corpus's records of it. Both have today's features."""
    device = next(parquet.read(FOLDER / "trials.parquet")).device
    corpus = files.read(pattern=files.path_for(device.name).stem)
    (device,) = (x for x in corpus if x == device)
    return device, with_todays_features(corpus[device], device)


@functools.cache
def load() -> Pools:
    calls = json.loads((FOLDER / "calls.json").read_text())
    stored = with_todays_features(parquet.read(FOLDER / "trials.parquet"), platform()[0])
    groups = {group[0].kernel.key: group for group in grouped(stored)}
    kernels = {key: group[0].kernel for key, group in groups.items()}

    def valid(records: Sequence[Record]) -> list[Record]:
        return [record for record in records if record.status is Status.OK]

    return Pools(
        next(iter(groups.values()))[0].device,
        {
            name: {kernels[key]: count for key, count in own.items() if key in kernels}
            for name, own in calls.items()
        },
        {kernels[key]: valid(group) for key, group in groups.items()},
        {kernels[key]: valid(g[:RANDOM]) for key, g in groups.items() if len(g) >= RANDOM},
    )


def _by_candidate(records: Sequence[Record]) -> list[list[Record]]:
    timings: dict[tuple[str, Candidate], list[Record]] = {}
    for record in records:
        timings.setdefault((record.kernel.key, record.candidate), []).append(record)
    return list(timings.values())


def _retime(tuner: Tuner) -> None:
    """The lowest of hundreds of single timings is too low by luck, and no ranker could find it."""
    for done in range(1, _TIMINGS):
        for group in grouped(tuner.records):
            task, timings = tuner.tasks[group[0].kernel], _by_candidate(group)
            bar = _CONTENDER * min(own[0].cost for own in timings)
            due = [own[0] for own in timings if len(own) == done and own[0].cost < bar]
            tuner.measure([(task, record.candidate) for record in due], lambda: False)


def _kernels(name: str) -> Mapping[Kernel, int]:
    return import_network(open_model(CASES[name].model, CASES[name].shapes)).kernels


def measure() -> dict:
    """It continues from its store after a stop."""
    networks: Mapping[str, Mapping[Kernel, int]] = {n: _kernels(n) for n in NETWORKS}
    kernels = {kernel: 1 for own in networks.values() for kernel in own}
    device, model = host_device(threads=2), mamba()
    with Store(results.WORK / "pools.sqlite") as store, LiveRunner(device) as runner:
        tuner = Tuner(kernels, device, runner, store)
        rng = random.Random(tuner.trials_reused)
        while tasks := [
            t for t in tuner.tasks.values() if not t.exhausted and t.trials < RANDOM + _SEARCHED
        ]:
            task = min(tasks, key=lambda task: task.trials)
            if task.trials < RANDOM:
                picks = proposals.sample(task, min(_BATCH, RANDOM - task.trials), rng)
            else:
                model.fit(tuner.records, TRAINING_STEPS)
                picks = proposals.evolve(task, model, _VISIT, rng)
            task.exhausted |= not picks
            tuner.measure([(task, candidate) for candidate in picks], lambda: False)
        _retime(tuner)
    kept = [
        sorted(own, key=lambda r: r.cost)[len(own) // 2] for own in _by_candidate(tuner.records)
    ]
    files.write(FOLDER / "trials.parquet", kept)
    calls = {name: {k.key: count for k, count in own.items()} for name, own in networks.items()}
    (FOLDER / "calls.json").write_text(json.dumps(calls, indent=1) + "\n")
    return {"kernels": len(kernels), "trials": len(kept)}
