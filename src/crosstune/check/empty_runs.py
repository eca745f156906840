"""Tries ONNX Runtime on empty tensors, in a process of its own.

Some of its operators refuse an empty tensor, and others, such as Einsum, end the process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from crosstune.check.inputs import sample_inputs
from crosstune.check.reference import Reference
from crosstune.frontend.ranges import Point
from crosstune.frontend.source import Source
from crosstune.worker import CallFailed, Worker, WorkerDied, WorkerHung

_LIMIT_S = 120.0


class _Runner:
    def __init__(self, source: Source, seed: int) -> None:
        self._source, self._seed = source, seed
        self._reference = Reference(source, threads=1)

    def run(self, point: Point) -> None:
        self._reference(sample_inputs(self._source.at(point), self._seed))


def points_that_run(source: Source, points: Sequence[Point], seed: int) -> list[Point]:
    """Returns those of the points at which the reference gives outputs."""
    found: list[Point] = []
    if points:
        sent = replace(source, refusal=None)  # An exception may not survive the way.
        with contextlib.closing(Worker(_Runner, sent, seed)) as worker:
            for point in points:
                with contextlib.suppress(CallFailed, WorkerDied, WorkerHung):
                    worker.call(_LIMIT_S, "run", point)
                    found.append(point)
    return found
