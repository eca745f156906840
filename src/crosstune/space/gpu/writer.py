"""Writes a program's phases as C functions.

A phase takes a status word, the scratch memory that lasts between phases, the output and then the
inputs. Its body knows `block`, `thread` and the floats of `shared`. Indices are 32 bits wide.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import resources

from crosstune.kernel.types import Kernel, Operand, Shape
from crosstune.space.sketch import Program

C_TYPES = {
    "float32": "float",
    "float64": "double",
    "bool": "unsigned char",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long",
    "uint64": "unsigned long",
}
OUTPUT = -1  # Among the numbers of a kernel's inputs.


def program_source(program: Program, kernel: Kernel, symbols: Sequence[str]) -> str:
    parameters = ["GLOBAL int *status", "GLOBAL float *scratch"]
    parameters.append(f"GLOBAL {C_TYPES[kernel.output.dtype]} *__restrict__ out")
    parameters += [
        f"const GLOBAL {C_TYPES[x.dtype]} *__restrict__ in{number}"
        for number, x in enumerate(kernel.inputs)
    ]
    parts = [(resources.files(__package__) / "prelude.h").read_text()]
    for phase, symbol in zip(program.phases, symbols, strict=True):
        source = CodeWriter(kernel)
        with source.scope(f"KERNEL({phase.threads}) {symbol}({', '.join(parameters)})"):
            source.add(f"BEGIN({phase.threads}, {max(phase.shared_bytes // 4, 1)});")
            phase.emit(source)
        parts += [*source.helpers, *source.lines]
    return "\n".join(parts) + "\n"


def operand_of(kernel: Kernel, number: int) -> Operand:
    return kernel.output if number == OUTPUT else kernel.inputs[number]


def in_fours(kernel: Kernel, number: int) -> bool:
    """Whether an operand's last axis can be accessed as aligned vectors of four floats."""
    operand = operand_of(kernel, number)
    misaligned = dict(kernel.attrs).get("misaligned", ())
    assert isinstance(misaligned, tuple)
    return (
        operand.dtype == "float32"
        and number not in misaligned
        and operand.strides[-1] == 1
        and not any(n % 4 for n in (operand.shape[-1], *operand.strides[:-1]))
    )


def offset(flat: str, shape: Shape, strides: Sequence[int]) -> str:
    """Of element number `flat` of a shape, with no division where neighbouring axes merge."""
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if extent > 1:
            merges = runs and runs[-1][1] == extent * stride
            runs.append((extent * (runs.pop()[0] if merges else 1), stride))
    index = unravel(flat, [extent for extent, _ in runs])
    return dot(index, [stride for _, stride in runs])


def unravel(flat: str, shape: Sequence[int]) -> list[str]:
    """`flat` is unsigned, and within the shape."""
    index = []
    for axis, extent in enumerate(shape):
        inner = math.prod(shape[axis + 1 :])
        quotient = f"({flat}) / {inner}" if inner > 1 else f"({flat})"
        leads = math.prod(shape[:axis]) == 1
        index.append("0" if extent == 1 else quotient if leads else f"{quotient} % {extent}")
    return index


def dot(index: Sequence[str], strides: Sequence[int]) -> str:
    pairs = zip(index, strides, strict=True)
    return " + ".join(f"({i}) * {stride}" for i, stride in pairs if stride and i != "0") or "0"


def all_of(*conditions: str | bool) -> str:
    """A condition that is `False` or empty stands for one that is not needed."""
    return " && ".join(c for c in conditions if isinstance(c, str) and c) or "true"


class CodeWriter:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.helpers: list[str] = []  # Definitions that go before the function.
        self._depth = 0
        self._numbers = itertools.count()

    def add(self, *lines: str) -> None:
        self.lines += ["  " * self._depth + line for line in lines]

    def let(self, c_type: str, value: str, name: str = "v") -> str:
        name = f"{name}{next(self._numbers)}"
        self.add(f"const {c_type} {name} = {value};")
        return name

    @contextmanager
    def scope(self, head: str) -> Iterator[None]:
        self.add(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    def when(self, *conditions: str | bool) -> AbstractContextManager[None]:
        return self.scope(f"if ({all_of(*conditions)})")

    def loop(self, name: str, count: int, unroll: int = 0) -> AbstractContextManager[None]:
        """By default it is unrolled in full."""
        self.add(f"#pragma unroll {min(unroll, count) or count}")
        return self.scope(f"for (unsigned {name} = 0; {name} < {count}; ++{name})")

    def load_at(self, pointer: str, width: int, space: str = "GLOBAL") -> list[str]:
        """One float, or an aligned vector of four."""
        if width == 1:
            return [self.let("float", f"*({pointer})")]
        vector = self.let("float4", f"*(const {space} float4 *)({pointer})")
        return [f"{vector}.{lane}" for lane in "xyzw"]

    def store_at(self, pointer: str, values: Sequence[str], space: str = "GLOBAL") -> None:
        if len(values) == 1:
            self.add(f"*({pointer}) = {values[0]};")
        else:
            self.add(f"*({space} float4 *)({pointer}) = make_float4({', '.join(values)});")

    def load(self, number: int, at: str, width: int = 1) -> list[str]:
        """`width` elements along an input's last axis, from a position that is a multiple of it."""
        operand = self.kernel.inputs[number]
        if width == 4 and in_fours(self.kernel, number):
            return self.load_at(f"in{number} + ({at})", 4)
        c_type, stride = C_TYPES[operand.dtype], operand.strides[-1]
        if not stride:
            return [self.let(c_type, f"in{number}[{at}]")] * width
        return [self.let(c_type, f"in{number}[{at} + {lane * stride}]") for lane in range(width)]

    def store(self, at: str, values: Sequence[str]) -> None:
        if len(values) == 4 and in_fours(self.kernel, OUTPUT):
            self.store_at(f"out + ({at})", values)
        else:
            stride = self.kernel.output.strides[-1]
            self.add(*(f"out[{at} + {lane * stride}] = {x};" for lane, x in enumerate(values)))
