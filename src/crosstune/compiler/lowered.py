"""TVM's features of lowered programs, for the baseline cost models that read them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crosstune.kernel.types import Kernel
from crosstune.records.types import STORE_FEATURES, Candidate, Device, Features
from crosstune.runtime.cpu import usable_cores
from crosstune.space.candidates import Space, plan_for
from crosstune.worker import Worker, share_out

Rows = NDArray[np.float32]

_MOST_WORKERS = 8
_LIMIT_S = 60.0
_NO_PROGRAM = np.zeros((1, STORE_FEATURES), np.float32)


class Extractor:
    def __init__(self) -> None:
        from crosstune.compiler.outline import store_features

        self._store_features = store_features

    def extract(self, kernel: Kernel, device: Device, candidate: Candidate) -> Rows:
        program = plan_for(kernel, device, candidate).program()
        return self._store_features(program, kernel, device.lanes)


class LoweredFeatures:
    """Call it with candidates. Its workers start at the first call, and it keeps every result."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._spaces: dict[tuple[str, str], Space] = {}
        self._rows: dict[tuple[tuple[str, str], Candidate], Rows] = {}

    def __enter__(self) -> LoweredFeatures:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.close()

    def can_lower(self, features: Features) -> bool:
        """False for another tuner's program, and for one from an earlier version of a sketch.

        An outline has no words either, so only a product in float32 has one.
        """
        if not features.candidate.version or features.kernel.precision != "float32":
            return False
        if features.group not in self._spaces:
            self._spaces[features.group] = Space(features.kernel, features.device)
        return features.candidate in self._spaces[features.group]

    def __call__(self, candidates: Sequence[Features]) -> list[Rows]:
        """A program that cannot be lowered gets one row of zeros."""
        keys = [(features.group, features.candidate) for features in candidates]
        new = {key: x for key, x in zip(keys, candidates, strict=True) if key not in self._rows}
        jobs = {k: (x.kernel, x.device, x.candidate) for k, x in new.items() if self.can_lower(x)}
        if jobs and not self._workers:
            self._workers = [Worker(Extractor) for _ in range(min(usable_cores(), _MOST_WORKERS))]
        found = dict(share_out(self._workers, _LIMIT_S, "extract", jobs.items()))
        for key in new:
            rows = found.get(key)
            self._rows[key] = rows if isinstance(rows, np.ndarray) and len(rows) else _NO_PROGRAM
        return [self._rows[key] for key in keys]
