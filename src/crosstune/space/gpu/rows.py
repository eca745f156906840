"""Elementwise programs with reductions inside them: softmax, layer norm, means.

for row (the axes that are not reduced), shared by a team of threads:
    for each reduction:
        for this thread's positions in the row: total op= its argument
        combine the team's totals: within a warp by shuffles, then through shared memory
    for this thread's positions: output = result

Adjacent threads lie along the last axis, reduced or not. A short row is held in registers. A long
sum is made in blocks, whose totals add up in float64.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from crosstune.arithmetic import ceil_div
from crosstune.kernel import steps
from crosstune.kernel.types import Kernel, Shape, Step
from crosstune.records.types import Device, Primitive
from crosstune.space.gpu.elementwise import expression, literal, write_step
from crosstune.space.gpu.work import INDEX_REGISTERS, WARP, GpuWork, fits, up_to
from crosstune.space.gpu.writer import C_TYPES, CodeWriter, offset
from crosstune.space.means import with_corrected_means
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

_MOST_HELD = 64  # Registers.
_UNROLL = 8  # Of a row that is not held.
_COMBINED_BY = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_LONGEST_PLAIN_SUM, _BLOCK = 128, 32  # Terms in one thread's total.
_POWERS = tuple(2**n for n in range(11))


class Rows(Sketch):
    name = "gpu_rows"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        if kernel.op != "rows" or not any(step.op in steps.REDUCTIONS for step in kernel.epilogue):
            return None
        length = math.prod(kernel.attr("shape")[axis] for axis in kernel.attr("axes"))
        return {"team": up_to(_POWERS, length), "threads": _POWERS[5:]}

    def __init__(self, kernel: Kernel, device: Device, d: Decisions) -> None:
        self.kernel, self.device, self.team, self.threads = kernel, device, d["team"], d["threads"]
        self.decisions = d
        shape, axes = kernel.attr("shape"), kernel.attr("axes")
        self.outer = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
        self.inner = tuple(n if axis in axes else 1 for axis, n in enumerate(shape))
        self.rows, self.length = math.prod(self.outer), math.prod(self.inner)
        self.teams = max(self.threads // self.team, 1)
        self.apart = 1 if len(shape) - 1 in axes else self.teams  # A team's members, in threads.
        self.blocks, self.turns = ceil_div(self.rows, self.teams), ceil_div(self.length, self.team)
        self.varying = steps.varying(kernel)
        self.loaded = [i for i in sorted(self.varying) if kernel.epilogue[i].op == "input"]
        self.held = self.turns * max(len(self.loaded), 1) <= _MOST_HELD
        self.registers = INDEX_REGISTERS + (self.turns if self.held else _UNROLL) * len(self.loaded)
        self.shared_bytes = 8 * self.threads * (self.team > 1 and self.team * self.apart > WARP)

    def plausible(self) -> bool:
        return (
            self.team <= self.threads
            and (self.teams < 2 * self.rows or self.threads == WARP)
            and fits(self.device, self.blocks, self.threads, self.registers, self.shared_bytes)
        )

    def primitives(self) -> list[Primitive]:
        return [
            Primitive("split", (self.rows, 1, self.teams, 1, 1), ("row",)),
            Primitive("split", (self.length, self.turns, self.team), ("k",)),
            Primitive("rfactor", (1, self.team), ("k",)),
            Primitive("bind", (self.blocks,), ("blockIdx.x",)),
            Primitive("bind", (self.threads,), ("threadIdx.x",)),
        ]

    def work(self) -> GpuWork:
        program = self.kernel.epilogue
        reductions = sum(step.op in steps.REDUCTIONS for step in program)
        ops = steps.vector_ops([program[i] for i in self.varying]) + reductions
        passes = 1 if self.held else reductions + 1
        warps = min(self.team, max(1, self.team * self.apart // WARP))
        combining = 12 * math.log2(self.team / warps) + (warps > 1) * (40 + 3 * warps)
        run = self.team if self.apart == 1 else self.teams  # Adjacent floats that are read at once.
        loads = self.turns * (passes * len(self.loaded) + (self.kernel.output.shape != self.outer))
        return GpuWork(
            blocks=self.blocks,
            threads=self.threads,
            instructions=30 + 2 * self.turns * ops + 4 * loads + reductions * combining,
            useful_instructions=self.rows * self.length * ops,
            registers=self.registers,
            shared_bytes=self.shared_bytes,
            shared_cycles=loads * ceil_div(WARP, run) + reductions * warps,
            waits=1 if self.held else passes * self.turns / _UNROLL,
            traffic_bytes=4 * self.threads * loads * ceil_div(8, run),
            more={"register_tile": self.turns, "slices": self.team, "input_run": run},
        )

    def program(self) -> Program:
        plan = Rows(with_corrected_means(self.kernel), self.device, self.decisions)
        phase = Phase(
            self.blocks, lambda s: _Writer(plan, s).run(), self.threads, self.shared_bytes
        )
        return Program((phase,))


class _Writer:
    """Threads past the last row or position read that one, since all must reach every barrier."""

    def __init__(self, plan: Rows, s: CodeWriter) -> None:
        self.plan, self.s, self.steps = plan, s, plan.kernel.epilogue
        self.fixed: dict[int, str] = {}  # The steps that have one value for the whole row.

    def run(self) -> None:
        plan, s, last = self.plan, self.s, len(self.steps) - 1
        team = f"thread / {plan.team}" if plan.apart == 1 else f"thread % {plan.teams}"
        s.add(
            f"const unsigned member = thread / {plan.apart} % {plan.team};",
            f"const unsigned own_row = block * {plan.teams} + {team};",
            f"const unsigned row = min(own_row, {plan.rows - 1}u);",
        )
        if plan.held:
            s.add(*(f"{C_TYPES[self.steps[i].dtype]} held{i}[{plan.turns}];" for i in plan.loaded))
            self._hold(constant=True)
            s.await_inputs()
            self._hold(constant=False)
        for number, step in enumerate(self.steps):
            if step.op in steps.REDUCTIONS:
                self.fixed[number] = self._reduce(f"total{number}", step)
            elif number not in plan.varying:
                self._value(number, self.fixed)
        output, exists = plan.kernel.output, f"own_row < {plan.rows}"
        if output.shape == plan.outer:
            with s.when(exists, "member == 0"):
                s.store(offset("row", plan.outer, output.strides), [self.fixed[last]])
        else:
            with self._sweep(), s.when(exists, "inside"):
                s.store(self._place(output.strides), [self._value(last, dict(self.fixed))])

    def _hold(self, constant: bool) -> None:
        with self._sweep():
            for number in self.plan.loaded:
                if self.plan.kernel.inputs[int(self.steps[number].value)].constant == constant:
                    self.s.add(f"held{number}[turn] = {self._load(self.steps[number])};")

    @contextmanager
    def _sweep(self) -> Iterator[None]:
        plan = self.plan
        with self.s.loop("turn", plan.turns, 0 if plan.held else _UNROLL):
            self.s.add(
                f"const bool inside = turn * {plan.team} + member < {plan.length};",
                f"const unsigned position = inside ? turn * {plan.team} + member : 0;",
            )
            yield

    def _place(self, strides: Shape) -> str:
        outer, inner = self.plan.outer, self.plan.inner
        return f"{offset('row', outer, strides)} + {offset('position', inner, strides)}"

    def _load(self, step: Step) -> str:
        number = int(step.value)
        return self.s.load(number, self._place(self.plan.kernel.inputs[number].strides))[0]

    def _value(self, number: int, known: dict[int, str]) -> str:
        if number not in known:
            step = self.steps[number]
            if self.plan.held and number in self.plan.loaded:
                known[number] = f"held{number}[turn]"
            elif step.op == "input":
                known[number] = self._load(step)
            else:
                args = [self._value(arg, known) for arg in step.args]
                known[number] = write_step(self.s, step, args)
        return known[number]

    def _reduce(self, total: str, step: Step) -> str:
        plan, s, c_type = self.plan, self.s, C_TYPES[step.dtype]

        def combine(value: str) -> str:
            return f"{total} = {expression(_COMBINED_BY[step.op], (total, value), step.dtype)};"

        neutral = literal(steps.neutral(step), step.dtype)
        s.add(f"{c_type} {total} = {neutral}, other_{total};")
        blocked = (step.op, step.dtype) == ("sum", "float32") and plan.turns > _LONGEST_PLAIN_SUM
        if blocked:
            s.add(f"double whole_{total} = 0;")
        with self._sweep():
            s.add(f"if (inside) {combine(self._value(step.args[0], dict(self.fixed)))}")
            if blocked:
                with s.when(f"turn % {_BLOCK} == {_BLOCK - 1}"):
                    s.add(f"whole_{total} += {total};", f"{total} = 0;")
        if blocked:
            s.add(f"{total} += whole_{total};")
        distance, end = plan.apart, plan.apart * plan.team
        while distance < min(end, WARP):
            s.add(f"EXCHANGE({c_type}, other_{total}, {total}, {distance});")
            s.add(combine(f"other_{total}"))
            distance *= 2
        if distance < end:
            slots = f"((LOCAL {c_type} *)shared)"
            s.add(f"{slots}[thread] = {total};", "BARRIER();", f"{total} = {neutral};")
            with s.loop("warp", end // distance):
                first = f"(thread & ~{end - distance}u)"
                s.add(combine(s.let(c_type, f"{slots}[{first} + warp * {distance}]")))
            s.add("BARRIER();")
        return total
