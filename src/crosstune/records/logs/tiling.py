"""Derived features of a logged program, by arithmetic on its tile sizes.

Ansor and MetaSchedule tile alike. On a GPU a spatial loop is split into five levels and a reduced
loop into three. On a CPU there are four levels and two.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from crosstune.kernel.types import Kernel, Shape
from crosstune.records.logs import gpu
from crosstune.records.types import Device


@dataclass
class Tiling:
    """What a reader has found in one program. Tiles list all their factors, outermost first."""

    tiles: list[Shape] = field(default_factory=list)
    threads: int = 0  # Of a program that is not tiled in levels.
    unroll: int = 0
    vectors: list[int] = field(default_factory=list)  # Widths of vector loads, input first.


def derived_features(tiling: Tiling, kernel: Kernel, device: Device) -> dict[str, float]:
    by_depth = {n: [t for t in tiling.tiles if len(t) == n and min(t) > 0] for n in (2, 3, 4, 5)}
    features: dict[str, float] = {"unroll": tiling.unroll}
    if tiling.vectors:
        features |= {"narrowest_load": min(tiling.vectors), "widest_load": max(tiling.vectors)}
    if len(tiling.vectors) == 2:
        features["input_load"], features["weight_load"] = tiling.vectors
    if spatial := by_depth[5]:
        features |= gpu.tiled_features(spatial, by_depth[3], tiling.unroll, kernel, device)
    elif spatial := by_depth[4]:
        features |= {
            "register_tile": math.prod(tile[3] for tile in spatial),
            "vector_extent": spatial[-1][3],
            "cache_tile": math.prod(tile[2] * tile[3] for tile in spatial),
            "outer_tiles": math.prod(tile[0] * tile[1] for tile in spatial),
            "block_depth": math.prod(tile[1] for tile in by_depth[2]),
        }
    elif tiling.threads:
        features["block_threads"] = tiling.threads
    if device.warp_size and (threads := features.get("block_threads")):
        features["warp_fill"] = threads / (math.ceil(threads / device.warp_size) * device.warp_size)
    return {name: float(max(value, 0)) for name, value in features.items()}
