"""What the search asks of a cost model."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from crosstune.records.types import Features, Record


class CostModel(Protocol):
    def score(self, candidates: Sequence[Features]) -> NDArray[np.float32]:
        """Higher is faster. Scores compare within one kernel on one device."""
        ...

    def fit(self, records: Sequence[Record], steps: int) -> None:
        """Train on from the present weights. Failed trials rank last."""
        ...
