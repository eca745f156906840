"""What a program asks of a GPU, and the named features that follow from it.

Where a feature means what one of an imported log does, it has the same name.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from crosstune.records.logs.gpu import residency
from crosstune.records.types import Device

WARP = 32
INDEX_REGISTERS = 24
MMA_CYCLES = 7  # For which one `mma.sync` keeps a tensor core.

# A nominal GPU. The estimate only has to order candidates roughly; measurements correct it.
_CYCLES_PER_US = 1700
_SCHEDULERS = 4  # Of a multiprocessor. Each issues one instruction of one warp in a cycle.
_LONE_WARP_CYCLES = 1.5  # Per instruction.
_WAIT_CYCLES = 600
_L2_BYTES_PER_CYCLE = 30  # Into one multiprocessor.
_MEMORY_BYTES_PER_CYCLE = 11  # Likewise, with all of them reading.
_BLOCK_CYCLES = 130
_LAUNCH_CYCLES = 2000
_MOST_REGISTERS = 255
_MOST_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class GpuWork:
    """Of a program's main phase. Counts are one thread's."""

    blocks: int
    threads: int  # In one block.
    instructions: float
    useful_instructions: float  # Over all threads: those that any program would need.
    registers: int = INDEX_REGISTERS
    shared_bytes: int = 0
    shared_cycles: float = 0  # For which its warp has the shared memory to itself.
    tensor_cycles: float = 0  # For which its warp has a tensor core to itself.
    waits: float = 1  # Trips to memory that cannot overlap.
    traffic_bytes: float = 0  # Of one block, to and from L2.
    weight_bytes: float = 0  # Read from memory: a network's weights are cold.
    later_cycles: float = 0  # Of a second phase, beside its launch.
    more: Mapping[str, float] = field(default_factory=dict)

    def floor_s(self, device: Device) -> float:
        """What no program for this kernel can beat."""
        arithmetic = self.useful_instructions / (WARP * _SCHEDULERS * device.cores)
        memory = self.weight_bytes / (_MEMORY_BYTES_PER_CYCLE * device.cores)
        return (max(arithmetic, memory) + _LAUNCH_CYCLES) / _CYCLES_PER_US / 1e6

    def features(self, device: Device) -> dict[str, float]:
        warps = math.ceil(self.threads / WARP)
        named = {
            "blocks": self.blocks,
            "block_threads": self.threads,
            "thread_registers": self.registers,
            "shared_bytes": self.shared_bytes,
            **self.more,
        }
        named |= residency(named, device)
        queued = math.ceil(self.blocks / device.cores)
        together = min(queued, named["resident_blocks"])
        waves = queued / together

        issue = self.instructions * waves * math.ceil(warps * together / _SCHEDULERS)
        shared = self.shared_cycles * warps * queued
        latency = math.ceil(waves) * (
            self.instructions * _LONE_WARP_CYCLES + self.waits * _WAIT_CYCLES
        )
        traffic = self.traffic_bytes * queued / _L2_BYTES_PER_CYCLE
        memory = self.weight_bytes / (_MEMORY_BYTES_PER_CYCLE * device.cores)
        tensor = self.tensor_cycles * waves * math.ceil(warps * together / _SCHEDULERS)
        limits = issue, shared, tensor, latency, traffic, memory, queued * _BLOCK_CYCLES
        cycles = math.hypot(*limits) + self.later_cycles
        cycles += _LAUNCH_CYCLES * (2 if self.later_cycles else 1)
        named |= {"tensor_share": tensor / cycles} if tensor else {}
        return named | {
            "estimate_us": cycles / _CYCLES_PER_US,
            "issue_share": issue / cycles,
            "shared_share": shared / cycles,
            "latency_share": latency / cycles,
            "refill_share": traffic / cycles,
            "memory_share": memory / cycles,
            "later_share": self.later_cycles / cycles,
            "parallel_balance": self.blocks / (queued * device.cores),
            "useful_share": self.useful_instructions
            / (self.instructions * self.threads * self.blocks),
        }


def fits(device: Device, blocks: int, threads: int, registers: int, shared_bytes: int = 0) -> bool:
    """Whether a launch keeps within the device's limits, without spilling registers."""
    return (
        blocks <= _MOST_BLOCKS
        and threads <= device.threads
        and threads % WARP == 0
        and registers <= min(_MOST_REGISTERS, device.registers // threads)
        and shared_bytes <= device.shared_bytes
    )


def up_to(values: tuple[int, ...], extent: int) -> tuple[int, ...]:
    """Those below an extent, and the first that covers it."""
    return values[: 1 + sum(value < extent for value in values)]
