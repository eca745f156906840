"""The study's results: means over kernels, and paired bootstrap intervals of differences."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

# The columns of `bench.Scores`.
TOP1, TOP5, PAIRWISE, TRACE_TOP1, TRACE_TOP5, TRACE_PAIRWISE = range(6)

_RESAMPLINGS = 4000


class Estimate(NamedTuple):
    """A mean over kernels, and its 95% interval."""

    mean: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def estimate(by_kernel: np.ndarray) -> Estimate:
    draws = np.random.default_rng(0).choice(by_kernel, (_RESAMPLINGS, len(by_kernel))).mean(1)
    return Estimate(float(by_kernel.mean()), *np.quantile(draws, (0.025, 0.975)).tolist())


class Arms:
    def __init__(self, arms: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
        self.raw = arms

    def of(self, arm: str, devices: Sequence[str] = ()) -> np.ndarray:
        """[kernel, column], averaged over the devices. Kernels have one order in every arm."""
        names = [f"{arm}@{device}" for device in devices] or [arm]
        return np.mean([[self.raw[n][key] for key in sorted(self.raw[n])] for n in names], axis=0)

    def gain(self, arm: str, control: str, devices: Sequence[str], column=PAIRWISE) -> Estimate:
        return estimate((self.of(arm, devices) - self.of(control, devices))[:, column])
