"""The lines of a MetaSchedule database's record file.

    [workload index, [[instructions, decisions], costs, target, tensors]]

An instruction is `[kind, inputs, attributes, outputs]`. A sampling instruction's outcome stands
apart, among the decisions, under the instruction's position.
"""

from __future__ import annotations

import itertools
import math
import re
from typing import Any

from crosstune.records.logs import workloads
from crosstune.records.logs.tiling import Tiling, derived_features
from crosstune.records.logs.values import foreign_candidate, timings, whole, wholes
from crosstune.records.types import Device, Features, Primitive, Record, Status

START = re.compile(r"\[\s*\d+\s*,\s*\[\s*\[\s*\[")
# The database's other file. Its workloads are serialised TVM objects, which are never opened.
WORKLOAD_START = re.compile(r'\[\s*"\d+"\s*,\s*"[A-Za-z0-9+/\\]{8}')

_KINDS = {
    "Fuse": "fuse",
    "Reorder": "reorder",
    "Parallel": "parallel",
    "Vectorize": "vectorize",
    "Unroll": "unroll",
    "Bind": "bind",
    "CacheRead": "cache_read",
    "CacheWrite": "cache_write",
    "ComputeAt": "compute_at",
    "ReverseComputeAt": "compute_at",
    "ComputeInline": "compute_inline",
    "ReverseComputeInline": "compute_inline",
    "RFactor": "rfactor",
    "StorageAlign": "storage_align",
    "Annotate": "pragma",
    "TransformLayout": "transform",
}
_BLOCK_LOOK_UPS = ("GetBlock", "GetSBlock")
_SILENT = ("Get", "Sample", "Unannotate", "EnterPostproc")  # These change no program.


def parse(row: Any, device: Device) -> Record:
    _, ((instructions, decisions), costs, _, arguments) = row
    # A trace opens by looking up the workload's blocks. Whether it needs the root varies.
    opening = itertools.takewhile(lambda step: step[0] in _BLOCK_LOOK_UPS, instructions)
    blocks = tuple(str(step[2][0]) for step in opening if step[2][0] != "root")
    tensors = tuple((str(dtype), wholes(shape)) for _, dtype, shape in arguments or [])
    kernel = workloads.from_metaschedule(blocks, tensors)
    primitives, tiling = _replay(instructions, dict(decisions))
    candidate = foreign_candidate("metaschedule", [instructions, decisions])
    times_s = timings(costs)
    return Record(
        Features(kernel, device, candidate, primitives, derived_features(tiling, kernel, device)),
        Status.OK if times_s else Status.FAILED,
        times_s,
    )


def _replay(
    instructions: list[Any], decisions: dict[int, Any]
) -> tuple[tuple[Primitive, ...], Tiling]:
    """The instructions with the sampled numbers and the blocks' names filled in."""
    known: dict[str, int | str] = {}
    extents: dict[str, int] = {}  # Of the loops that splits have made.
    primitives, tiling = [], Tiling()
    for position, (kind, inputs, attributes, outputs) in enumerate(instructions):
        values = [known.get(x, x) if isinstance(x, str) else x for x in inputs]
        if kind in _BLOCK_LOOK_UPS:
            known[outputs[0]] = str(attributes[0])
        elif kind == "SamplePerfectTile" and position in decisions:
            tiling.tiles.append(wholes(decisions[position]))
            known.update(zip(outputs, tiling.tiles[-1], strict=True))
        elif kind == "SampleCategorical" and position in decisions:
            known[outputs[0]] = whole(attributes[0][decisions[position]])
        elif kind == "Split":
            factors = [whole(value) if isinstance(value, int) else 0 for value in values[1:]]
            extents.update(zip(outputs, factors, strict=False))
            primitives.append(
                Primitive("split", (math.prod(factors), *factors[1:]), (str(values[0]),))
            )
        elif not kind.startswith(_SILENT):
            parts = [*values, *attributes]
            numbers = tuple(whole(part) for part in parts if isinstance(part, int))
            names = tuple(part.strip('"') for part in parts if isinstance(part, str))
            known_kind = kind in _KINDS
            primitives.append(
                Primitive(
                    _KINDS.get(kind, "other"), numbers, names if known_kind else (*names, kind)
                )
            )
            if kind == "Vectorize" and extents.get(names[0]):
                tiling.vectors.append(extents[names[0]])
            elif kind == "Bind" and names[-1] == "threadIdx.x":
                tiling.threads = max(tiling.threads, extents.get(names[0], 0))
            elif kind == "Annotate" and numbers and names[-1] == "meta_schedule.unroll_explicit":
                tiling.unroll = numbers[0]
    return tuple(primitives), tiling
