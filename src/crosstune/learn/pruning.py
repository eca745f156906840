"""Shrinks a data set, after the published description in Verma et al. (arXiv 2304.05430).

Failures and repeats of a program go first. Each operator kind of each device then keeps its share,
drawn with the weight

    (how far a record's attention lies from its kernel's mean, as a rank) * log2(2 + FLOPs)

where the attention is that which a briefly trained `joint` model pays to the kernel, the hardware
and the derived features. Records that it reads like all the others add least.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crosstune.learn.lists import grouped
from crosstune.learn.model import OnProgress, ignore_progress, subrange
from crosstune.learn.models import joint
from crosstune.learn.selection import apportion, ranks
from crosstune.records.types import Record, Status

METHODS = ("verma", "random")

_STEPS = 300


def prune(
    records: Sequence[Record],
    keep: float,
    method: str,
    seed: int,
    on_progress: OnProgress = ignore_progress,
) -> list[Record]:
    """At most `keep` of the records, in order. `random` is the control, and draws from all."""
    rng, count = np.random.default_rng(seed), round(keep * len(records))
    if method == "random":
        return [records[at] for at in np.sort(rng.permutation(len(records))[:count])]

    valid = (record for record in reversed(records) if record.status is Status.OK)
    distinct = list({(r.features.group, r.candidate): r for r in valid}.values())
    kept = distinct if count >= len(distinct) else _draw(distinct, count, rng, on_progress)
    chosen = set(map(id, kept))
    return [record for record in records if id(record) in chosen]


def _draw(
    records: list[Record], count: int, rng: np.random.Generator, on_progress: OnProgress
) -> list[Record]:
    model = joint.joint(int(rng.integers(2**63)))
    model.train(records, _STEPS, subrange(on_progress, 0, 0.5))
    kinds: dict[tuple[str, str], list[Record]] = defaultdict(list)
    weights: dict[tuple[str, str], list[NDArray[np.float64]]] = defaultdict(list)
    groups = grouped(records)
    for number, group in enumerate(groups):
        on_progress(0.5 + number / len(groups) / 2)
        kernel, paid = group[0].kernel, joint.attention(model, [r.features for r in group])
        kind = kernel.family, group[0].device.key
        kinds[kind] += group
        unusual = ranks(np.linalg.norm(paid - paid.mean(0), axis=1))
        weights[kind].append(unusual * np.log2(2.0 + kernel.flops))
    kept = []
    for kind, share in zip(kinds, apportion([len(x) for x in kinds.values()], count), strict=True):
        probabilities = np.hstack(weights[kind])
        places = rng.choice(
            len(probabilities), share, replace=False, p=probabilities / probabilities.sum()
        )
        kept += [kinds[kind][place] for place in places]
    return kept
