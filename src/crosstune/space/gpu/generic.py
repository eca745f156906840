"""Any operator that no other sketch knows, from the loops that TVM defines it by.

Each stage of the definition is a phase with a thread for each of its results. A stage that is not
one plain loop nest runs on one thread. TVM writes the C of one thread's work.
"""

from __future__ import annotations

import math
from functools import partial

from crosstune.arithmetic import ceil_div
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.space.gpu.elementwise import literal
from crosstune.space.gpu.work import GpuWork
from crosstune.space.gpu.writer import C_TYPES, CodeWriter
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

_FUNCTIONS = (
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "pow", "sqrt", "erf", "fabs"),
    *("floor", "ceil", "trunc", "round", "fmod", "atan2", "hypot", "copysign", "nextafter"),
    *(f"{a}{name}{h}" for a in ("", "a") for name in ("sin", "cos", "tan") for h in ("", "h")),
)
# What TVM's code expects from headers.
_NAMES = (
    *(f"#define {name}_t {c_type}" for name, c_type in C_TYPES.items() if "int" in name),
    *(f"#define u{name} unsigned {name}" for name in ("char", "short", "int")),
    f"#define CUDART_INF_F {literal(math.inf, 'float32')}",
    f"#define CUDART_NAN_F {literal(math.nan, 'float32')}",
    "#ifdef __OPENCL_VERSION__",
    *(f"#define {name}f {name}" for name in _FUNCTIONS),
    "#define nearbyintf rint",
    "#endif",
)


class Generic(Sketch):
    name = "gpu_generic"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        return {"threads": (128,)} if kernel.op == "generic" else None

    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        self.kernel, self.threads = kernel, d["threads"]
        self.items = list(map(math.prod, zip(*map(kernel.attr, ("stages", "widths")), strict=True)))
        self.blocks = [ceil_div(items, self.threads) for items in self.items]

    def plausible(self) -> bool:
        return True

    def primitives(self) -> list[Primitive]:
        return [Primitive("bind", (blocks,), ("blockIdx.x",)) for blocks in self.blocks]

    def work(self) -> GpuWork:
        updates = max(self.kernel.flops, *self.items)
        return GpuWork(max(self.blocks), self.threads, 20 * updates / max(self.items), updates)

    def program(self) -> Program:
        stages = enumerate(self.blocks)
        phases = (Phase(blocks, partial(self._emit, n), self.threads) for n, blocks in stages)
        return Program(tuple(phases), shared_floats=self.kernel.attr("scratch")[-1])

    def _emit(self, stage: int, s: CodeWriter) -> None:
        from crosstune.space.cpu.generic_lowering import stage_as_c

        s.helpers += [*_NAMES, f"DEVICE {stage_as_c(self.kernel, stage, f'stage{stage}')}"]
        names = [
            "status",
            "0",
            "scratch",
            "out",
            *(f"in{n}" for n in range(len(self.kernel.inputs))),
        ]
        s.add(
            f"long pointers[] = {{{', '.join(f'(long){name}' for name in names)}}};",
            f"const unsigned item = block * {self.threads} + thread;",
            f"if (item < {self.items[stage]}) stage{stage}(item, pointers);",
        )
