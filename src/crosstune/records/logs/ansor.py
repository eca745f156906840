"""Ansor's log lines, versions 0.2 to 0.6, which TenSet's are too.

{"i": [[workload key, target, ...], [[], steps]], "r": [costs, error, _, timestamp], "v": ...}
"""

from __future__ import annotations

import itertools
import math
import re
from typing import Any

from crosstune.arithmetic import ceil_div
from crosstune.records.logs import workloads
from crosstune.records.logs.tiling import Tiling, derived_features
from crosstune.records.logs.values import foreign_candidate, timings, whole, wholes
from crosstune.records.types import Device, Features, Primitive, Record, Status

# A tool such as `jq` may have put the keys in another order.
START = re.compile(r'\{(\s*|(?=.*"r"\s*:\s*\[).*)"i"\s*:\s*\[\s*\[')

_VECTORIZE, _THREAD_X = 2, 6
_ANNOTATIONS = {1: "unroll", _VECTORIZE: "vectorize", 3: "parallel"}
_BINDINGS = dict(
    enumerate(("vthread.x", *(f"{a}Idx.{b}" for b in "xyz" for a in ("block", "thread"))), 4)
)
_PLAIN_STEPS = {
    "FU": "fuse",
    "RE": "reorder",
    "CA": "compute_at",
    "CI": "compute_inline",
    "CR": "compute_root",
    "RF": "rfactor",
    "SA": "storage_align",
}
_STATUSES = {
    **dict.fromkeys((1, 2, 3, 6), Status.BUILD_ERROR),
    4: Status.CRASH,
    5: Status.WRONG,
    7: Status.TIMEOUT,
}


def parse(row: Any, device: Device) -> Record:
    (key, *_), (_, steps) = row["i"]
    costs, error, _, timestamp = row["r"]
    kernel = workloads.from_ansor_key(key)
    primitives = tuple(_primitive(step) for step in steps)
    derived = derived_features(_tiling(steps), kernel, device)
    times_s = timings(costs) if whole(error) == 0 else ()
    return Record(
        Features(kernel, device, foreign_candidate("ansor", steps), primitives, derived),
        Status.OK if times_s else _STATUSES.get(error, Status.FAILED),
        times_s,
        # The timestamp tells a repeated trial from a repeated line. It is never a feature.
        versions={"ansor": str(row.get("v", "")), "timestamp": str(timestamp)},
    )


def _flat(values: list[Any]) -> tuple[int, ...]:
    return tuple(
        n for value in values for n in wholes(value if isinstance(value, list) else [value])
    )


def _primitive(step: list[Any]) -> Primitive:
    code, stage, *rest = step
    place = f"stage{whole(stage)}"
    if code == "SP":
        loop, extent, factors, _ = rest
        return Primitive("split", _flat([extent, factors]), (place, f"loop{whole(loop)}"))
    if code in ("FSP", "FFSP"):  # Its factors are those of the steps that it names.
        return Primitive("split", (0, *_flat(rest[1:])), (place, f"loop{whole(rest[0])}", code))
    if code == "AN":
        loop, annotation = wholes(rest)
        if annotation in _BINDINGS:
            return Primitive("bind", (loop,), (place, _BINDINGS[annotation]))
        return Primitive(_ANNOTATIONS.get(annotation, "other"), (loop,), (place,))
    if code in ("CHR", "CHW"):
        kind = "cache_read" if code == "CHR" else "cache_write"
        return Primitive(kind, _flat(rest[1:]), (place, str(rest[0])))
    if code == "PR":
        name, _, value = rest[1].partition("$")
        return Primitive("pragma", (whole(int(value)),) if value.isdigit() else (), (place, name))
    if code in _PLAIN_STEPS:
        return Primitive(_PLAIN_STEPS[code], _flat(rest), (place,))
    return Primitive("other", (), (place, str(code)))


def _tiling(steps: list[Any]) -> Tiling:
    tiling = Tiling()
    for number, (code, stage, *rest) in enumerate(steps):
        if code == "PR" and rest[1].startswith("auto_unroll_max_step$"):
            tiling.unroll = max(tiling.unroll, int(rest[1].partition("$")[2]))
        if code != "SP" or not (factors := wholes(rest[2])) or min(factors) < 1:
            continue
        after = itertools.takewhile(lambda step: step[0] == "AN", steps[number + 1 : number + 3])
        annotations = {step[3] for step in after if step[1] == stage}
        if len(factors) == 1 and _VECTORIZE in annotations:
            tiling.vectors.insert(0, factors[0])  # Ansor schedules the last stage first.
        elif len(factors) == 1 and _THREAD_X in annotations:
            tiling.threads = max(tiling.threads, factors[0])
        else:
            tiling.tiles.append((ceil_div(whole(rest[1]), math.prod(factors)), *factors))
    return tiling
