"""Starts a kernel's search from the winners of the most similar kernels."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from crosstune.kernel.types import Kernel
from crosstune.records.types import Candidate, Device, Exemplar
from crosstune.space.candidates import Space

_UNEQUAL = 0.5  # A tile that divides one extent rarely divides another, however near.
_NEIGHBOURS = 12


def _profile(kernel: Kernel, device: Device) -> list[float]:
    """Logarithms of what decides a schedule, each scaled by how much it does."""
    *outer, width, columns = (1, *kernel.output.shape)
    attrs = dict(kernel.attrs)
    strides, weights = attrs.get("strides"), (kernel.output, *kernel.inputs[:2])[-1]
    weighted = (
        (math.prod(outer) * width, 1.0),
        (width, 0.5),
        (columns, 1.0),
        (kernel.flops / (math.prod(outer) * width * columns), 1.0),
        (math.prod(weights.shape[:2]) if len(weights.shape) == 4 else 1, 2.0),
        (math.prod(strides) if isinstance(strides, tuple) else 1, 2.0),
        (1 + len(kernel.epilogue), 0.3),
        (1 if kernel.precision == "float32" else 8 if kernel.precision == "tf32" else 16, 3.0),
        (device.vector_bits, 6.0),
        (device.threads, 1.5),
        (device.l2_bytes, 0.5),
    )
    return [weight * math.log2(max(value, 1)) for value, weight in weighted]


class Seeds:
    def __init__(self, exemplars: Iterable[Exemplar]) -> None:
        self._by_family: dict[str, list[Exemplar]] = defaultdict(list)
        for exemplar in exemplars:
            self._by_family[exemplar.kernel.family].insert(0, exemplar)  # The latest wins ties.
        self._profiles = {
            family: np.array([_profile(x.kernel, x.device) for x in members])
            for family, members in self._by_family.items()
        }

    def __call__(self, space: Space, count: int) -> list[Candidate]:
        """Up to `count` winners, fitted to this space, the most similar kernel's first."""
        if (family := space.kernel.family) not in self._profiles:
            return []
        gaps = np.abs(self._profiles[family] - _profile(space.kernel, space.device))
        distances = gaps.sum(1) + _UNEQUAL * np.count_nonzero(gaps, axis=1)
        nearest = np.argsort(distances, kind="stable")[:_NEIGHBOURS]
        fitted = (space.nearest(self._by_family[family][at].candidate) for at in nearest)
        return list(dict.fromkeys(filter(None, fitted)))[:count]


def known_winners(exemplars: Iterable[Exemplar], device: Device) -> dict[Kernel, Candidate]:
    """The kernels that have a sketch on this device, with the most similar device's winner."""
    ordered = sorted(
        exemplars, key=lambda x: (x.device.isa == device.isa, x.device.threads == device.threads)
    )
    winners = {exemplar.kernel: exemplar.candidate for exemplar in ordered}
    return {kernel: winner for kernel, winner in winners.items() if Space(kernel, device).sketches}


def sample_around(
    space: Space, winner: Candidate, count: int, rng: random.Random
) -> list[Candidate]:
    """Up to `count` candidates such as a search meets: half near a winner, and half anywhere."""
    near = [space.nearest(winner) or space.sample(rng)]
    while len(near) < count // 2:
        near.append(space.mutate(rng.choice([near[0], rng.choice(near)]), rng))
    return list(dict.fromkeys([*near, *(space.sample(rng) for _ in range(count - len(near)))]))
