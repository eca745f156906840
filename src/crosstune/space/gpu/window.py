"""Depthwise convolutions and poolings.

for thread (image, tile of rows, tile of pixels, vector of channels):
    for tap: for pixel of the tile: accumulate

Adjacent threads take adjacent channels. Inputs that a tile's pixels share are loaded once, and the
L1 cache serves those that tiles share.
"""

from __future__ import annotations

import math
from functools import partial

from crosstune.arithmetic import ceil_div
from crosstune.kernel import steps
from crosstune.kernel.geometry import is_window, window_axes
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.space.gpu.elementwise import expression, finish, literal
from crosstune.space.gpu.work import INDEX_REGISTERS, GpuWork, fits, up_to
from crosstune.space.gpu.writer import CodeWriter, all_of, dot, in_vectors, unravel
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

_LONGEST_UNROLLED = 9  # Taps along one axis.
_LARGEST_BODY = 900  # Updates.
_MOST_WEIGHTS = 100  # In an unrolled body. The compiler loads them all first, and would spill.


class Window(Sketch):
    name = "gpu_window"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        if not is_window(kernel):
            return None
        _, height, width, channels = kernel.output.shape
        return {
            "rows": up_to((1, 2, 4), height),
            "pixels": up_to((1, 2, 3, 4, 7), width),
            "lanes": (1,) if channels % 4 else (1, 4),
            "threads": (32, 64, 128, 256, 512),
        }

    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        self.kernel, self.device, self.axes = kernel, device, window_axes(kernel)
        self.tile, self.lanes, self.threads = (d["rows"], d["pixels"]), d["lanes"], d["threads"]
        images, *sizes, channels = kernel.output.shape
        self.grid = images, *map(ceil_div, sizes, self.tile), channels // self.lanes
        self.blocks = ceil_div(math.prod(self.grid), self.threads)
        self.sums = math.prod(self.tile) * self.lanes
        self.unrolled = [min(axis.taps, _LONGEST_UNROLLED) for axis in self.axes]
        self.registers = INDEX_REGISTERS + 3 * self.sums

    def plausible(self) -> bool:
        within = fits(self.device, self.blocks, self.threads, self.registers)
        return within and self.sums * math.prod(self.unrolled) <= _LARGEST_BODY

    def primitives(self) -> list[Primitive]:
        _, height, width, channels = self.kernel.output.shape
        return [
            Primitive("split", (height, 1, 1, 1, self.tile[0]), ("y",)),
            Primitive("split", (width, 1, 1, 1, self.tile[1]), ("x",)),
            Primitive("split", (channels, 1, self.threads, 1, self.lanes), ("column",)),
            Primitive("cache_write", (self.sums,), ("local",)),
            Primitive("bind", (self.blocks,), ("blockIdx.x",)),
            Primitive("bind", (self.threads,), ("threadIdx.x",)),
        ]

    def work(self) -> GpuWork:
        kernel, taps = self.kernel, math.prod(axis.taps for axis in self.axes)
        pairs = zip(self.axes, self.tile, strict=True)
        inputs = math.prod(min(axis.reach(n), axis.taps * n) for axis, n in pairs)
        loads = inputs * (1 if in_vectors(kernel, 0) else self.lanes) + taps * (kernel.op == "conv")
        finishing = 2 * steps.vector_ops(kernel.epilogue) + 2
        return GpuWork(
            blocks=self.blocks,
            threads=self.threads,
            instructions=40 + loads * (3 + self.lanes) + self.sums * (taps + finishing),
            useful_instructions=math.prod(kernel.output.shape) * taps,
            registers=self.registers,
            shared_cycles=loads * self.lanes,
            waits=1 + loads / 16,
            traffic_bytes=4 * self.threads * (self.sums + inputs * self.lanes / 2),
            more={
                "register_tile": self.sums,
                "input_load": self.lanes,
                "ops_per_load": taps / loads,
            },
        )

    def program(self) -> Program:
        return Program((Phase(self.blocks, self._emit, self.threads),))

    def _emit(self, s: CodeWriter) -> None:
        kernel, (rows, pixels) = self.kernel, self.tile
        highest = dict(kernel.attrs).get("reduce") == "max"
        neutral = literal(-math.inf if highest else 0, "float32")
        image, y, x, vector = unravel("item", self.grid)
        cells = [(i, j) for i in range(rows) for j in range(pixels)]
        sums = {(i, j): [f"sum{i}_{j}_{lane}" for lane in range(self.lanes)] for i, j in cells}
        s.add(
            f"const unsigned item = block * {self.threads} + thread;",
            f"if (item >= {math.prod(self.grid)}) return;",
            f"const int image = {image}, channel = {vector} * {self.lanes};",
            f"const int top = {y} * {rows}, left = {x} * {pixels};",
            *(f"float {name} = {neutral};" for names in sums.values() for name in names),
        )
        down, across = self.axes
        unrolled = self.unrolled[0] if math.prod(self.unrolled) * self.lanes <= _MOST_WEIGHTS else 1
        with s.loop("r", down.taps, unrolled), s.loop("t", across.taps, self.unrolled[1]):
            if kernel.op == "conv":
                at = dot(("r", "t", "0", "channel"), kernel.inputs[1].strides)
                weights = s.load(1, at, self.lanes)
            for cell in cells:
                for lane, value in enumerate(self._inputs(s, cell, neutral)):
                    total = sums[cell][lane]
                    value += f" * {weights[lane]}" if kernel.op == "conv" else ""
                    op = "maximum" if highest else "add"
                    s.add(f"{total} = {expression(op, (total, value), 'float32')};")
        for i, j in cells:
            with s.when(f"top + {i} < {down.outputs}", f"left + {j} < {across.outputs}"):
                index = "image", f"top + {i}", f"left + {j}", "channel"
                finish(s, sums[i, j], partial(dot, index))

    def _inputs(self, s: CodeWriter, cell: tuple[int, int], neutral: str) -> list[str]:
        """Loads from the nearest place that exists, so that the compiler can merge equal loads."""
        places, inside = [], []
        for axis, corner, n, tap in zip(self.axes, ("top", "left"), cell, "rt", strict=True):
            shift = f"(int){tap} * {axis.dilation} + {n * axis.stride - axis.pad}"
            place = s.let("int", f"{corner} * {axis.stride} + ({shift})")
            places.append(f"min(max({place}, 0), {axis.inputs - 1})")
            inside.append(axis.padded and f"(unsigned){place} < {axis.inputs}")
        at = dot(("image", *places, "channel"), self.kernel.inputs[0].strides)
        valid = s.let("bool", all_of(*inside))
        return [s.let("float", f"{valid} ? {x} : {neutral}") for x in s.load(0, at, self.lanes)]
