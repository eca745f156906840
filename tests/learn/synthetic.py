"""A made-up machine whose costs are known, so that learning is tested without timing."""

import math
import random
from dataclasses import replace

import numpy as np

from crosstune.kernel.types import Kernel, Operand
from crosstune.records.types import (
    STORE_FEATURES,
    Candidate,
    Device,
    Features,
    Primitive,
    Record,
    Status,
)

DEVICE = Device("toy", isa="avx2", vector_bits=256, registers=16, cores=2, threads=2)
ORDERS = (("i", "j", "k"), ("i", "k", "j"), ("k", "i", "j"))


def matmul(size: int) -> Kernel:
    square = Operand.dense((size, size))
    return Kernel("matmul", (square, square), square, flops=2 * size**3)


def trial(kernel: Kernel, rng: random.Random, misleading: bool = False) -> Record:
    """A random schedule. The best tile depends on the kernel, and the loop order matters.

    The only derived feature is an optional estimate, which ranks the schedules backwards.
    """
    size = kernel.output.shape[0]
    rows, columns, unroll = rng.randint(1, 16), rng.randint(1, 16), 2 ** rng.randrange(5)
    order = rng.randrange(len(ORDERS))
    primitives = (
        Primitive("split", (size, rows), ("i",)),
        Primitive("split", (size, columns), ("j",)),
        Primitive("reorder", (), ORDERS[order]),
        *[Primitive("prefetch", (64,), ("b",))] * rng.randrange(3),
        Primitive("unroll", (unroll,), ("k",)),
    )
    best_rows = 3 if size < 200 else 10
    slowness = 0.6 * abs(math.log(rows / best_rows)) + 1.5 / columns + 0.25 * order + 0.3 / unroll
    derived = {"estimate_us": math.exp(-slowness)} if misleading else {}
    decisions = (("rows", rows), ("columns", columns), ("order", order), ("unroll", unroll))
    return Record(
        Features(kernel, DEVICE, Candidate("toy", 1, decisions), primitives, derived),
        Status.OK,
        (kernel.flops * 1e-11 * math.exp(slowness),),
    )


def trials(size: int, count: int, seed: int = 0, misleading: bool = False) -> list[Record]:
    """Distinct candidates, so that a slice of them is held out from the rest."""
    kernel, rng = matmul(size), random.Random(seed)
    found: dict[Candidate, Record] = {}
    while len(found) < count:
        record = trial(kernel, rng, misleading)
        found[record.candidate] = record
    return list(found.values())


def on(name, records, **properties):
    device = replace(DEVICE, name=name, **properties)
    return [replace(r, features=replace(r.features, device=device)) for r in records]


def lowering(candidates):
    """Stands in for TVM's features, with one store for each decision."""
    programs = []
    for features in candidates:
        values = [value for _, value in features.candidate.decisions]
        programs.append(np.eye(len(values), STORE_FEATURES, dtype=np.float32))
        programs[-1] *= np.log2(2 + np.array(values))[:, None]
    return programs
