"""Lowered features that are kept on disk, for the parts in which their cost is not measured."""

import functools
import hashlib
import sqlite3
from collections.abc import Sequence

import numpy as np

from benchmarks import results
from crosstune.compiler.lowered import LoweredFeatures
from crosstune.records.types import STORE_FEATURES, Candidate, Features

_BATCH = 500


@functools.cache
def _key(group: tuple[str, str], candidate: Candidate) -> bytes:
    return hashlib.sha1(repr((group, candidate)).encode()).digest()


class KeptFeatures(LoweredFeatures):
    def __init__(self) -> None:
        super().__init__()
        results.WORK.mkdir(parents=True, exist_ok=True)
        self._file = sqlite3.connect(results.WORK / "lowered.sqlite", timeout=60)
        self._file.execute("CREATE TABLE IF NOT EXISTS kept (key PRIMARY KEY, rows)")
        self._kept = dict(self._file.execute("SELECT key, rows FROM kept"))

    def __call__(self, candidates: Sequence[Features]) -> list[np.ndarray]:
        keys = [_key(x.group, x.candidate) for x in candidates]
        new = [pair for pair in zip(keys, candidates, strict=True) if pair[0] not in self._kept]
        for first in range(0, len(new), _BATCH):
            names, batch = zip(*new[first : first + _BATCH], strict=True)
            found = dict(zip(names, (x.tobytes() for x in super().__call__(batch)), strict=True))
            with self._file:
                self._file.executemany("INSERT OR REPLACE INTO kept VALUES (?, ?)", found.items())
            self._kept |= found
        return [np.frombuffer(self._kept[key], "f").reshape(-1, STORE_FEATURES) for key in keys]
