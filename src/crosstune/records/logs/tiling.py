"""Derived features of a logged program, by arithmetic on its tile sizes.

Ansor and MetaSchedule tile alike. On a GPU a spatial loop is split into block, virtual thread,
thread and two inner levels, and a reduced loop into three, of which the inner two are staged in
shared memory. On a CPU there are four levels and two.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from crosstune.records.types import Device, Kernel, Shape


@dataclass
class Tiling:
    """What a reader has found in one program. Tiles list all their factors, outermost first."""

    tiles: list[Shape] = field(default_factory=list)
    threads: int = 0  # Of a program that is not tiled in levels.
    unroll: int = 0
    vectors: list[int] = field(default_factory=list)  # The widths of vectorised loads.


def _product(tiles: Sequence[Shape], *levels: int) -> int:
    return math.prod(tile[level] for tile in tiles for level in levels)


def derived_features(tiling: Tiling, kernel: Kernel, device: Device) -> dict[str, float]:
    by_depth = {n: [t for t in tiling.tiles if len(t) == n and min(t) > 0] for n in (2, 3, 4, 5)}
    features: dict[str, float] = {"unroll": tiling.unroll}
    if tiling.vectors:
        features |= {"narrowest_load": min(tiling.vectors), "widest_load": max(tiling.vectors)}
    if spatial := by_depth[5]:
        features |= _gpu_features(spatial, by_depth[3], kernel, device)
    elif spatial := by_depth[4]:
        features |= {
            "register_tile": _product(spatial, 3),
            "vector_extent": spatial[-1][3],
            "cache_tile": _product(spatial, 2, 3),
            "outer_tiles": _product(spatial, 0, 1),
            "block_depth": _product(by_depth[2], 1),
        }
    elif tiling.threads:
        features["block_threads"] = tiling.threads
    if device.warp_size and (threads := features.get("block_threads")):
        features["warp_fill"] = threads / (math.ceil(threads / device.warp_size) * device.warp_size)
    return {name: float(max(value, 0)) for name, value in features.items()}


def _gpu_features(
    spatial: list[Shape], reduced: list[Shape], kernel: Kernel, device: Device
) -> dict[str, float]:
    blocks, threads = _product(spatial, 0), _product(spatial, 2)
    outputs, depth = _product(spatial, 1, 3, 4), _product(reduced, 1, 2)
    features: dict[str, float] = {
        "blocks": blocks,
        "block_threads": threads,
        "virtual_threads": _product(spatial, 1),
        "register_tile": outputs,
        "block_depth": depth,
        "staging_rounds": _product(reduced, 0),
        "round_ops": outputs * depth,
        "last_axis_threads": spatial[-1][2],
        "last_axis_run": spatial[-1][3] * spatial[-1][4],
    }
    if device.cores:
        features["blocks_per_core"] = blocks / device.cores
    if device.registers:
        features["register_fill"] = outputs * threads / device.registers
    tiles = [*spatial, *reduced]
    if staged := _operand_floats(kernel, [math.prod(tile[1:]) for tile in tiles]):
        own = [t[1] * t[3] * t[4] for t in spatial] + [t[1] * t[2] for t in reduced]
        features |= {
            "shared_bytes": 4 * staged,
            "staged_per_thread": staged / threads,
            "ops_per_staged": outputs * threads * depth / staged,
            "ops_per_load": outputs * depth / _operand_floats(kernel, own),
        }
        if device.shared_bytes:
            features["shared_fill"] = 4 * staged / device.shared_bytes
    return features


def _operand_floats(kernel: Kernel, extents: Sequence[int]) -> int:
    """The input and weights behind one tile; 0 if the kernel's loops are not known.

    A kernel's `loops` name them in order: images n, filters f, pixels y and x, channels c, taps
    r and s, and g for a batch or a depthwise channel, which both operands have.
    """
    attrs = dict(kernel.attrs)
    loops = str(attrs.get("loops", ""))
    if len(loops) != len(extents):
        return 0
    n, f, y, x, c, r, s, g = (dict(zip(loops, extents, strict=True)).get(a, 1) for a in "nfyxcrsg")
    sy, sx = kernel.attr("strides") if "strides" in attrs else (1, 1)
    return int(g * c * (n * ((y - 1) * sy + r) * ((x - 1) * sx + s) + f * r * s))
