"""What a program that is tiled in levels asks of a GPU.

A spatial loop is split into block, virtual thread, thread and two inner levels. A reduced loop is
split into three, of which the inner two are staged in shared memory:

    for block, thread (in parallel):
        for round:
            all threads copy a tile of the input and of the weights to shared memory
            for depth, virtual thread, inner: accumulate in registers
        store the registers
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crosstune.kernel.types import Kernel, Shape
from crosstune.records.types import Device

_LANES = 32  # Threads whose accesses are served together, and the banks of shared memory.
_SECTOR = 8  # Floats in the least that is moved to or from device memory.
_MOST_REGISTERS = 255  # Of one thread.
_INDEX_REGISTERS = 24
_PLAIN_SHARED_BYTES = 64 << 10
_MOST_RESIDENT = 32  # Blocks on one multiprocessor.


def _product(tiles: Sequence[Shape], *levels: int) -> int:
    return math.prod(tile[level] for tile in tiles for level in levels)


def tiled_features(
    spatial: list[Shape], reduced: list[Shape], unroll: int, kernel: Kernel, device: Device
) -> dict[str, float]:
    threads = _product(spatial, 2)
    outputs, depth = _product(spatial, 1, 3, 4), _product(reduced, 1, 2)
    stores = _warp_offsets(spatial, _strides([math.prod(tile) for tile in spatial]))
    features: dict[str, float] = {
        "blocks": _product(spatial, 0),
        "block_threads": threads,
        "virtual_threads": _product(spatial, 1),
        "register_tile": outputs,
        "inner_tile": _product(spatial, 4),
        "block_depth": depth,
        "inner_depth": _product(reduced, 2),
        "staging_rounds": _product(reduced, 0),
        "round_ops": outputs * depth,
        "unrolled_share": min(1, max(unroll, 1) / (_product(spatial, 3, 4) * depth)),
        "last_axis_threads": spatial[-1][2],
        "last_axis_run": spatial[-1][3] * spatial[-1][4],
        "store_sectors": len({offset // _SECTOR for offset in stores}) * _SECTOR / len(stores),
    }
    features |= _operand_features(spatial, reduced, kernel)
    return features | residency(features, device)


class _Axis(NamedTuple):
    """One axis of an operand: the loop that steps along it, and a window's loop beside that."""

    loop: str
    stride: int = 1
    taps: str = ""

    def extent(self, extents: Mapping[str, int]) -> int:
        return (extents[self.loop] - 1) * self.stride + extents.get(self.taps, 1)


def _operands(kernel: Kernel, loops: str) -> dict[str, list[_Axis]]:
    """A kernel's `loops` name them in order: images n, filters f, pixels y and x, channels c, taps
    r and s, and g for a batch or a depthwise channel, which both operands have.
    """
    if "y" not in loops:
        orders = {"input": "gnc", "weight": "gcf"}
        return {name: [_Axis(a) for a in order if a in loops] for name, order in orders.items()}
    down, across = kernel.attr("strides")
    image = [_Axis(a) for a in "ngc" if a in loops]
    return {
        "input": [*image, _Axis("y", down, "r"), _Axis("x", across, "s")],
        "weight": [_Axis(a) for a in "fgcrs" if a in loops],
    }


def _operand_features(
    spatial: list[Shape], reduced: list[Shape], kernel: Kernel
) -> dict[str, float]:
    loops, tiles = str(dict(kernel.attrs).get("loops", "")), [*spatial, *reduced]
    if len(loops) != len(tiles):
        return {}
    threads = _product(spatial, 2)
    round_ops = _product(spatial, 1, 3, 4) * _product(reduced, 1, 2)
    by_loop = dict(zip(loops, tiles, strict=True))
    whole = {loop: math.prod(tile) for loop, tile in by_loop.items()}
    block = {loop: math.prod(tile[1:]) for loop, tile in by_loop.items()}
    thread = {
        loop: block[loop] // t[2] if len(t) == 5 else block[loop] for loop, t in by_loop.items()
    }
    step = {loop: thread[loop] if len(tile) == 5 else 1 for loop, tile in by_loop.items()}

    features: dict[str, float] = {}
    totals: dict[str, float] = dict.fromkeys(("staged", "moved", "loads", "served", "held"), 0)
    for name, axes in _operands(kernel, loops).items():
        shape = [axis.extent(block) for axis in axes]
        run = 1
        for axis, extent in zip(reversed(axes), reversed(shape), strict=True):
            run *= extent
            if extent < axis.extent(whole):
                break
        steps = {a.loop: a.stride * s for a, s in zip(axes, _strides(shape), strict=True)}
        offsets = _warp_offsets(spatial, [steps.get(loop, 0) for loop in loops[: len(spatial)]])
        conflicts = max(Counter(offset % _LANES for offset in set(offsets)).values())
        staged, loads = math.prod(shape), math.prod(axis.extent(thread) for axis in axes)
        features |= {
            f"{name}_run": run,
            f"{name}_conflicts": conflicts,
            f"{name}_copies": staged / threads,
            f"{name}_reuse": round_ops / loads,
        }
        totals["staged"] += staged
        totals["moved"] += staged * (1 + (_SECTOR - 1) / run)
        totals["loads"] += loads
        totals["served"] += loads * conflicts
        totals["held"] += math.prod(axis.extent(step) for axis in axes)
    return features | {
        "shared_bytes": 4 * totals["staged"],
        "staged_per_thread": totals["staged"] / threads,
        "ops_per_staged": round_ops * threads / totals["staged"],
        "ops_per_moved": round_ops * threads / totals["moved"],
        "ops_per_load": round_ops / totals["loads"],
        "ops_per_bank_cycle": round_ops / totals["served"],
        "thread_registers": _product(spatial, 1, 3, 4) + totals["held"] + _INDEX_REGISTERS,
    }


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _warp_offsets(spatial: Sequence[Shape], strides: Sequence[int]) -> Shape:
    """Where the first threads of a block touch an array that has these strides, loop by loop."""
    pairs = zip(spatial, strides, strict=True)
    return _offsets(tuple((t[2], t[3] * t[4] * stride) for t, stride in pairs if t[2] > 1))


@functools.lru_cache(maxsize=1 << 14)
def _offsets(counts_and_steps: tuple[tuple[int, int], ...]) -> Shape:
    axes = ([n * step for n in range(min(count, _LANES))] for count, step in counts_and_steps)
    return tuple(map(sum, itertools.islice(itertools.product(*axes), _LANES)))


def residency(program: Mapping[str, float], device: Device) -> dict[str, float]:
    """How the program fills the device, as far as the device's properties are known."""
    threads, features = program["block_threads"], {}
    registers = program.get("thread_registers") or program["register_tile"] + _INDEX_REGISTERS
    shared_bytes = program.get("shared_bytes", 0)
    if device.cores:
        features["blocks_per_core"] = program["blocks"] / device.cores
    if device.registers:
        features["register_fill"] = registers / min(_MOST_REGISTERS, device.registers / threads)
    if device.shared_bytes and shared_bytes:
        features["shared_fill"] = shared_bytes / device.shared_bytes
    if all((device.cores, device.registers, device.shared_bytes, device.threads, device.warp_size)):
        # A multiprocessor holds about twice the threads and shared memory that one block may use,
        # unless a block may ask for all of the memory.
        capacity = device.shared_bytes * (2 if device.shared_bytes <= _PLAIN_SHARED_BYTES else 1)
        slots = math.ceil(threads / device.warp_size) * device.warp_size
        limits = (
            _MOST_RESIDENT,
            2 * device.threads // slots,
            device.registers // (slots * min(registers, _MOST_REGISTERS)),
            capacity // max(shared_bytes, 1),
        )
        resident = max(1, min(limits))
        waves = features["blocks_per_core"] / resident
        features |= {
            "resident_blocks": resident,
            "occupancy": min(resident, features["blocks_per_core"]) * slots / (2 * device.threads),
            "wave_fill": waves / math.ceil(waves),
        }
    return features
