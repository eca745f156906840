"""The study's parts. Each task returns its arms' scores, by names like `tlp@V100`."""

import dataclasses
import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.study import enriched
from benchmarks.study.bench import Bench, Scores, judge
from benchmarks.study.replay import trials_to_best
from benchmarks.study.workloads import DEVICES, FOLDS, HOME, KINDS, LATER
from crosstune.learn import pruning, sampling, training, weights
from crosstune.learn.evaluation import RANDOM_START, rankable
from crosstune.learn.models import joint, mamba, tlp
from crosstune.learn.models.neural import NeuralCostModel
from crosstune.learn.models.random_model import RandomCostModel
from crosstune.learn.transfer.methods import METHODS, TransferSetup
from crosstune.records.types import Device, Record

SHARE, SMALL_SHARE, KEEP = 0.1, 0.07, 0.55
# The derived features that are worked out from a device's properties.
HARDWARE_FEATURES = frozenset(
    {"blocks_per_core", "register_fill", "shared_fill", "warp_fill"}
    | {"resident_blocks", "occupancy", "wave_fill"}
)
_RANDOM_DRAWS = 20

Task = tuple
Arms = dict[str, Scores]


def _trained(b: Bench, model: NeuralCostModel, records: Sequence[Record]) -> NeuralCostModel:
    model.train(records, b.steps)
    return model


def _base(b: Bench, make: Callable, device: str, fold: int) -> NeuralCostModel:
    """As `crosstune train` makes it from all of a device's training kernels."""
    model, records = make(fold), b.data.records(device, b.data.split(fold)[0])
    return b.kept(f"{model.name}-{device}-{fold}", lambda: training.train(model, records, b.steps))


def _judged(b: Bench, arm: str, model, fold: int, devices: Sequence[str] = (HOME,)) -> Arms:
    return {f"{arm}@{d}": b.judge(model, d, b.data.split(fold)[1]) for d in devices}


def _mean_of(draws: Sequence[Scores]) -> Scores:
    return {key: np.mean([d[key] for d in draws], 0).round(4).tolist() for key in draws[0]}


def models(b: Bench, device: str, fold: int) -> Arms:
    test = b.data.split(fold)[1]
    draws = [b.judge(RandomCostModel(seed), device, test) for seed in range(_RANDOM_DRAWS)]
    model = _base(b, mamba.mamba, device, fold)
    return {f"random@{device}": _mean_of(draws), **_judged(b, "mamba", model, fold, [device])}


def published_tlp(b: Bench, fold: int) -> Arms:
    return _judged(b, "tlp", _base(b, tlp.tlp, HOME, fold), fold, DEVICES)


def enriched_tlp(b: Bench, fold: int) -> Arms:
    records = b.data.records(HOME, b.data.split(fold)[0])
    return _judged(b, "tlp-enriched", _trained(b, enriched.enriched_tlp(fold), records), fold)


def samplers(b: Bench, sampler: str, fold: int) -> Arms:
    pool = b.data.records(HOME, b.data.split(fold)[0])
    sample = sampling.from_log(
        pool, SHARE, sampler=sampler, proxy_model=mamba.mamba(fold), seed=fold, cold_start=True
    )
    model = training.train(mamba.mamba(fold), sample, b.steps)
    return _judged(b, f"sampler-{sampler}", model, fold)


def pruned(b: Bench, method: str, fold: int) -> Arms:
    kept = pruning.prune(b.data.records(HOME, b.data.split(fold)[0]), KEEP, method, fold)
    return _judged(b, f"pruned-{method}", training.train(mamba.mamba(fold), kept, b.steps), fold)


def continual(b: Bench, fold: int) -> Arms:
    """V100, then K80, then MI50. Every method learns from the sample that RDU chose for CKD."""
    source, arms = _base(b, mamba.mamba, HOME, fold), {}
    arms |= _judged(b, "unadapted", source, fold, LATER)
    current = dict.fromkeys(("ckd", "finetune", "scratch"), source)
    for device in LATER:
        pool = b.data.records(device, b.data.split(fold)[0])
        sample = sampling.from_log(
            pool,
            SHARE,
            sampler="rdu",
            proxy_model=current["ckd"].copy(fold),
            seed=fold,
            cold_start=False,
        )
        for method, model in current.items():
            current[method] = model = training.transfer(model, method, _setup(b, sample, fold))
            arms |= _judged(b, f"{method}-after-{device}", model, fold, DEVICES)
        content = weights.to_bytes(
            weights.TrainedModel(current["ckd"], devices=(), kernels=frozenset())
        )
        arms[f"ckd-bytes-after-{device}"] = {str(fold): [len(content)]}
    content = weights.to_bytes(weights.TrainedModel(source, devices=(), kernels=frozenset()))
    return arms | {f"ckd-bytes-after-{HOME}": {str(fold): [len(content)]}}


def _setup(b: Bench, sample: Sequence[Record], fold: int) -> TransferSetup:
    earlier = b.data.records(HOME, b.data.split(fold)[0])
    return TransferSetup(sample, steps=training.transfer_steps(b.steps), seed=fold, earlier=earlier)


def _small_sample(b: Bench, device: str, fold: int) -> list[Record]:
    pool = b.data.records(device, b.data.split(fold)[0])
    return random.Random(fold).sample(pool, round(SMALL_SHARE * len(pool)))


def _replayed(b: Bench, make: Callable, device: str, fold: int) -> Scores:
    """Trials on the random start and on the trace. Failed trials count as well."""
    test = b.data.split(fold)[1]
    traces = [b.data.traces[device][key] for key in test]
    starts = [rankable(trace)[0][:RANDOM_START] for trace in traces]
    views = (trials_to_best(make(), x, np.random.default_rng(fold)) for x in (starts, traces))
    return {key: list(trials) for key, *trials in zip(test, *views, strict=True)}


def transfer(b: Bench, device: str, fold: int) -> Arms:
    """From V100, with one random 7% of the target for every method."""
    source = _base(b, mamba.mamba, HOME, fold)
    setup, seeds = _setup(b, _small_sample(b, device, fold), fold), itertools.count()
    draws = [
        _replayed(b, lambda: RandomCostModel(next(seeds)), device, fold)
        for _ in range(_RANDOM_DRAWS)
    ]
    arms = {f"replay-random@{device}": _mean_of(draws)}
    adapted = {method: adapt(source, setup) for method, adapt in METHODS.items()}
    for method, model in adapted.items():
        arms |= _judged(b, f"small-{method}", model, fold, [device])
    for method, model in {"unadapted": source, **adapted}.items():
        arms[f"replay-{method}@{device}"] = _replayed(b, lambda m=model: m.copy(fold), device, fold)
    return arms


def mtl_tlp(b: Bench, fold: int) -> Arms:
    """The V100's TLP gains a head for each later device, with the same 7% of each."""
    sample = [record for device in LATER for record in _small_sample(b, device, fold)]
    model = METHODS["mtl"](_base(b, tlp.tlp, HOME, fold), _setup(b, sample, fold))
    return _judged(b, "mtl-tlp", model, fold, LATER)


def without_hardware(record: Record) -> Record:
    """As if it had been imported for a GPU of which nothing is known."""
    derived = {k: v for k, v in record.features.derived.items() if k not in HARDWARE_FEATURES}
    device = Device(record.device.name, "gpu")
    features = dataclasses.replace(record.features, device=device, derived=derived)
    return dataclasses.replace(record, features=features)


def left_out(b: Bench, device: str, fold: int) -> Arms:
    train, test = b.data.split(fold)
    seen = [
        record for other in DEVICES if other != device for record in b.data.records(other, train)
    ]
    unseen, arms = b.data.records(device, test), {}
    for arm, view in (("joint", lambda record: record), ("joint-blind", without_hardware)):
        model = _trained(b, joint.joint(fold), list(map(view, seen)))
        arms[f"{arm}@{device}"] = judge(model, list(map(view, unseen)))
    return arms


def splits(b: Bench, split: str) -> Arms:
    """Every split is judged on the same rows of V100: each kernel's every fourth valid one."""
    shared = b.data.shared
    held = {id(r) for trace in rankable(b.data.records(HOME, shared)) for r in trace[::FOLDS]}
    if split == "within-kernel":
        records = [r for r in b.data.records(HOME, shared) if id(r) not in held]
        rounds = [(_trained(b, mamba.mamba(), records), shared)]
    elif split == "by-kernel":
        rounds = [(_base(b, mamba.mamba, HOME, f), b.data.split(f)[1]) for f in range(FOLDS)]
    elif split == "by-device":  # The next fold's model has been trained on this fold's kernels.
        models = [_base(b, mamba.mamba, LATER[0], (f + 1) % FOLDS) for f in range(FOLDS)]
        rounds = [(model, b.data.split(fold)[1]) for fold, model in enumerate(models)]
    else:
        rounds = []
        for kind in KINDS:
            own = [key for key in shared if b.data.kind(key) == kind]
            others = b.data.records(HOME, [key for key in shared if key not in own])
            rounds.append((_trained(b, mamba.mamba(), others), own))
    scores: Scores = {}
    for model, keys in rounds:
        scores |= judge(model, b.data.records(HOME, keys), lambda record: id(record) in held)
    return {f"split-{split}": scores}


def speed(b: Bench) -> Arms:
    """Each model's parameters, and the candidates that it encodes and scores per second."""
    records = b.data.records(HOME, b.data.shared)[::20]
    contenders = [make(0) for make in (mamba.mamba, tlp.tlp, enriched.enriched_tlp)]
    rates: dict[str, list[float]] = {model.name: [] for model in contenders}
    for model in contenders:
        model.train(records, 10)
    for model in contenders * 5:
        start = time.perf_counter()
        model.score([record.features for record in records])
        rates[model.name].append(len(records) / (time.perf_counter() - start))
    sizes = {m.name: sum(p.numel() for p in m.network.parameters()) for m in contenders}
    return {"speed": {name: [sizes[name], round(statistics.median(rates[name]))] for name in sizes}}


class Part(NamedTuple):
    run: Callable[..., Arms]
    tasks: list[tuple]  # The arguments of each call.


def _part(run: Callable[..., Arms], *axes: Sequence) -> Part:
    return Part(run, list(itertools.product(*axes)))


_EACH_FOLD = range(FOLDS)
SPLITS = ("within-kernel", "by-kernel", "by-operator", "by-device")
# Those that train the models that others start from come first.
PARTS = {
    "models": _part(models, DEVICES, _EACH_FOLD),
    "tlp": _part(published_tlp, _EACH_FOLD),
    "tlp-enriched": _part(enriched_tlp, _EACH_FOLD),
    "samplers": _part(samplers, sampling.SAMPLERS, _EACH_FOLD),
    "pruning": _part(pruned, pruning.METHODS, _EACH_FOLD),
    "continual": _part(continual, _EACH_FOLD),
    "transfer": _part(transfer, LATER, _EACH_FOLD),
    "mtl-tlp": _part(mtl_tlp, _EACH_FOLD),
    "left-out": _part(left_out, DEVICES, _EACH_FOLD),
    "splits": _part(splits, SPLITS),
    "speed": _part(speed),
}
ALONE = ("speed",)  # Timings, beside which nothing else may run.
