"""The parts that need no hardware: ranking, replay, and a platform that is left out."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.corpus import files, knowledge
from benchmarks.tuning import arms, pools, replay
from benchmarks.tuning.lowering import KeptFeatures
from crosstune.knowledge import adaptation
from crosstune.learn import evaluation, training
from crosstune.learn.metrics import network_top_k
from crosstune.learn.models.joint import joint
from crosstune.learn.models.mamba import mamba
from crosstune.learn.transfer.methods import METHODS, TransferSetup
from crosstune.records.types import Record

SEEDS = range(3)
TRIALS_PER_KERNEL = 24

_SHARE = 0.1


def _accuracy(model, groups: Sequence[Sequence[Record]]) -> list[float]:
    result = evaluation.evaluate(model, groups)
    return [result.top1, result.top5, result.pairwise]


def ranking(names: Sequence[str] = (*arms.COST_MODELS, "estimate")) -> dict:
    """Top-1, top-5 and pairwise by kernel, and then top-1 and top-5 by network."""
    stored, rows = pools.load(), {}
    with KeptFeatures() as lowered:
        for name in names:
            model = mamba() if name == "estimate" else arms.make(name, 0, lowered).model
            scored = {
                kernel: (model.score([r.features for r in own]), [r.cost for r in own])
                for kernel, own in stored.drawn.items()
            }
            networks = [
                [(*scored[kernel], calls) for kernel, calls in own.items() if kernel in scored]
                for own in stored.networks.values()
            ]
            rows[name] = _accuracy(model, list(stored.drawn.values()))
            rows[name] += [float(np.mean([network_top_k(x, k) for x in networks])) for k in (1, 5)]
    return {"platform": files.title(stored.device), "kernels": len(stored.drawn), "models": rows}


def _replays(stored: pools.Pools, make: Callable[[int], arms.Arm]) -> dict:
    return {
        name: [
            replay.curve(
                make(seed), kernels, stored.records, TRIALS_PER_KERNEL * len(kernels), seed
            )
            for seed in SEEDS
        ]
        for name, kernels in stored.networks.items()
    }


def replays() -> dict:
    stored = pools.load()
    with KeptFeatures() as lowered:
        curves = {
            name: _replays(stored, lambda seed, name=name: arms.make(name, seed, lowered))
            for name in ("crosstune", *arms.COST_MODELS, *arms.ABLATIONS)
        }
    return {"platform": files.title(stored.device), "curves": curves}


def _held_back(record: Record) -> bool:
    return zlib.crc32(record.kernel.key.encode()) % 5 == 0


def new_platform() -> dict:
    """The pools' platform is left out, with all of its silicon if the corpus has another CPU.

    It is judged on the pools, and the earlier platforms on a fifth of their kernels.
    """
    stored, corpus = pools.load(), files.read()
    earlier = [device for device in corpus if device.name != stored.device.name]
    earlier = earlier or [device for device in corpus if device != stored.device]
    training_records = {
        device: [r for r in corpus[device] if not _held_back(r)] for device in corpus
    }
    platforms = {device: training_records[device] for device in earlier}
    own = training_records[stored.device]
    chain = knowledge.chained(platforms)
    known = knowledge.reviewed(chain, platforms)
    old = [record for device in earlier for record in training_records[device]]
    tenth = knowledge.chosen(known, own, _SHARE)
    setup = TransferSetup(tenth, steps=adaptation.steps_for(tenth), earlier=old)
    models = {
        "unadapted": known.model,
        "all": adaptation.adapt(
            known, "ckd", TransferSetup(own, steps=adaptation.steps_for(own))
        ).model,
        "alone": training.train(mamba(), own, knowledge.STEPS),
        **{name: adaptation.adapt(known, name, setup).model for name in METHODS},
        "joint": training.train(joint(), [*old, *setup.sample], knowledge.STEPS),
    }
    tests = [evaluation.rankable(filter(_held_back, corpus[device])) for device in earlier]
    return {
        "platform": files.title(stored.device),
        "other_silicon": earlier[0].name != stored.device.name,
        "unreviewed": [_accuracy(chain.model, groups)[2] for groups in tests],
        "models": {
            name: {
                "accuracy": _accuracy(model, list(stored.drawn.values())),
                "earlier": [_accuracy(model, groups)[2] for groups in tests],
                "curves": _replays(stored, lambda seed, m=model: arms.Arm(m.copy(seed))),
            }
            for name, model in models.items()
        },
    }
