"""What the search, the samplers and the weights file ask of a cost model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from crosstune.records.types import Features, Record

Floats = NDArray[np.float32]
OnProgress = Callable[[float], None]  # It gets the share that is done.
# Each candidate's lowered program, as one row of TVM's features per store.
Lowering = Callable[[Sequence[Features]], list[Floats]]


def ignore_progress(done: float) -> None:
    """An `OnProgress` that shows nothing."""


def subrange(on_progress: OnProgress, start: float, end: float) -> OnProgress:
    """For one part of a longer job."""
    return lambda done: on_progress(start + done * (end - start))


class CostModel(Protocol):
    def score(self, candidates: Sequence[Features]) -> Floats:
        """Higher is faster. Scores compare within one kernel on one device."""
        ...

    def fit(self, records: Sequence[Record], steps: int) -> None:
        """Train on from the present weights, between a search's batches. Failures rank last."""
        ...


@runtime_checkable
class Learner(CostModel, Protocol):
    """A cost model with something to save."""

    @property
    def name(self) -> str: ...

    def train(
        self, records: Sequence[Record], steps: int, on_progress: OnProgress = ignore_progress
    ) -> None:
        """One full training run on a fixed set of records."""
        ...

    def embed(self, candidates: Sequence[Features]) -> Floats:
        """A vector for each candidate. Those that the model takes for alike lie close."""
        ...

    def state(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """All that it has learnt, as JSON data and arrays."""
        ...

    def restore(self, layout: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> None:
        """The inverse of `state`. Raises KeyError, RuntimeError or ValueError on a misfit."""
        ...
