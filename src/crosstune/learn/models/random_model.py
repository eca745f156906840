"""The control that every learned model has to beat."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crosstune.records.types import Features, Record


class RandomCostModel:
    """Draws a fresh score on every call, so a search under it favours no part of the space."""

    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)

    def score(self, candidates: Sequence[Features]) -> NDArray[np.float32]:
        return self._rng.random(len(candidates), np.float32)

    def fit(self, records: Sequence[Record], steps: int) -> None:
        """Learn nothing."""
