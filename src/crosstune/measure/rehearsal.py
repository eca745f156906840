"""Times finalists inside whole networks, where the caches hold what they will hold in use."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crosstune.measure.probes import at
from crosstune.measure.stage import Stage
from crosstune.records.types import Candidate, Kernel
from crosstune.runtime.native import Launch
from crosstune.space.candidates import plan_for
from crosstune.space.sketch import Program
from crosstune.space.steps import Array

MOST_ROUNDS = 150


class Performer(NamedTuple):
    """One call of a network, with the program to try there."""

    kernel: Kernel
    candidate: Candidate
    # Of the output and then the inputs, among the activations. None stands for a weight.
    offsets: tuple[int | None, ...]


def _weight_bytes(performer: Performer, program: Program) -> list[int]:
    """What each operand takes of the weights, in whole cache lines."""
    sizes = [0]
    for number, operand in enumerate(performer.kernel.inputs):
        packing = program.packings.get(number)
        size = 4 * packing.floats if packing else operand.span * np.dtype(operand.dtype).itemsize
        sizes.append(-(-size // 64) * 64 if operand.constant else 0)
    return sizes


def rehearse(
    stage: Stage, casts: Sequence[Sequence[Performer]], arena_bytes: int, seconds: float
) -> list[list[float]]:
    """Each call's median time, from running the casts in alternation on made-up data."""
    deadline = time.monotonic() + seconds
    programs = {
        p: plan_for(p.kernel, stage.device, p.candidate).program() for cast in casts for p in cast
    }
    sizes = {p: _weight_bytes(p, program) for p, program in programs.items()}
    weights = stage.reserve("weights", max(sum(sum(sizes[p]) for p in cast) for cast in casts))
    shared = stage.reserve("shared", 4 * max(p.shared_floats for p in programs.values()))
    arena = stage.reserve("arena", arena_bytes)
    local_floats = max(program.local_floats for program in programs.values())

    runs = []
    for cast in casts:
        launches: list[Launch] = []
        firsts, used = [], 0
        for p in cast:
            addresses = [at(shared)]
            for offset, size in zip(p.offsets, sizes[p], strict=True):
                addresses.append(at(weights, used) if offset is None else at(arena, offset))
                used += size
            firsts.append(len(launches))
            launches += stage.launches(p.kernel, p.candidate, programs[p], addresses)
        runs.append((stage.schedule(launches, local_floats), firsts))

    rounds: list[list[Array]] = []
    runs[0][0].run()
    round_s = 0.0
    while not rounds or (len(rounds) < MOST_ROUNDS and time.monotonic() + round_s < deadline):
        rounds.append([np.add.reduceat(run.run_timed(), firsts) for run, firsts in runs])
        round_s = float(np.sum(rounds[-1]))
    medians: list[list[float]] = np.median(rounds, axis=0).tolist()
    return medians
