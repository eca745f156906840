"""Writes a program's phases as C functions.

A phase takes a status word, the scratch memory that lasts between phases, the output and then the
inputs. Its body knows `block`, `thread` and the floats of `shared`. Indices are 32 bits wide.
A value of a half type is widened to a float where it is loaded, and rounded where it is stored.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import resources

from crosstune.dtypes import HALVES, itemsize, loaded_as
from crosstune.kernel.types import Kernel, Operand, Shape
from crosstune.space.sketch import Program

C_TYPES = {
    "float32": "float",
    "float64": "double",
    **dict.fromkeys(HALVES, "unsigned short"),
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
VECTOR_BYTES = 16
_AWAIT = "AWAIT_INPUTS();"


def program_source(program: Program, kernel: Kernel, symbols: Sequence[str]) -> str:
    parameters = ["GLOBAL int *status", "GLOBAL float *scratch"]
    parameters.append(f"GLOBAL {C_TYPES[kernel.output.dtype]} *__restrict__ out")
    # With __restrict__, a load may move up past AWAIT_INPUTS. So only weights have it.
    parameters += [
        f"const GLOBAL {C_TYPES[x.dtype]} *{'__restrict__ ' * x.constant}in{number}"
        for number, x in enumerate(kernel.inputs)
    ]
    parts = [(resources.files(__package__) / "prelude.h").read_text()]
    for phase, symbol in zip(program.phases, symbols, strict=True):
        source = CodeWriter(kernel)
        with source.scope(f"KERNEL({phase.threads}) {symbol}({', '.join(parameters)})"):
            source.add(f"BEGIN({phase.threads}, {max(phase.shared_bytes // 4, 1)});")
            phase.emit(source)
        if not source.has_awaited:
            source.lines.insert(2, f"  {_AWAIT}")
        parts += [*source.helpers, *source.lines]
    return "\n".join(parts) + "\n"


def operand_of(kernel: Kernel, number: int) -> Operand:
    return kernel.output if number == OUTPUT else kernel.inputs[number]


def is_aligned(kernel: Kernel, number: int) -> bool:
    """Whether an operand starts where a vector may."""
    misaligned = dict(kernel.attrs).get("misaligned", ())
    assert isinstance(misaligned, tuple)
    return number not in misaligned


def in_vectors(kernel: Kernel, number: int, width: int = 4) -> bool:
    """Whether an operand's last axis can be accessed as aligned vectors of that many floats."""
    operand = operand_of(kernel, number)
    return (
        operand.dtype in ("float32", *HALVES)
        and width * itemsize(operand.dtype) <= VECTOR_BYTES
        and is_aligned(kernel, number)
        and operand.strides[-1] == 1
        and not any(n % width for n in (operand.shape[-1], *operand.strides[:-1]))
    )


def value_type(dtype: str) -> str:
    """The C type of a loaded element."""
    return C_TYPES[loaded_as(dtype)]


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
        self.has_awaited = False
        self._depth = 0
        self._numbers = itertools.count()

    def add(self, *lines: str) -> None:
        self.lines += ["  " * self._depth + line for line in lines]

    def await_inputs(self) -> None:
        """Only weights may be read before this. A phase that never calls it waits at its start."""
        self.add(_AWAIT)
        self.has_awaited = True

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

    def warp_loop(self, name: str, count: int, unroll: int = 0) -> AbstractContextManager[None]:
        """A `loop` that may hold instructions which a whole warp runs together."""
        self.add(f"UNROLL({min(unroll, count) or count})")
        return self.scope(f"for (unsigned {name} = 0; {name} < {count}; ++{name})")

    def load_at(self, pointer: str, width: int, space: str = "GLOBAL") -> list[str]:
        """One float, or aligned vectors of four."""
        if width == 1:
            return [self.let("float", f"*({pointer})")]
        starts = (f"*(const {space} float4 *)({pointer} + {at})" for at in range(0, width, 4))
        vectors = [self.let("float4", start) for start in starts]
        return [f"{vector}.{lane}" for vector in vectors for lane in "xyzw"]

    def store_at(self, pointer: str, values: Sequence[str], space: str = "GLOBAL") -> None:
        if len(values) == 1:
            self.add(f"*({pointer}) = {values[0]};")
            return
        for at in range(0, len(values), 4):
            vector = f"make_float4({', '.join(values[at : at + 4])})"
            self.add(f"*({space} float4 *)({pointer} + {at}) = {vector};")

    def _vector_width(self, number: int, width: int) -> int:
        return next((n for n in (8, 4) if n <= width and in_vectors(self.kernel, number, n)), 1)

    def load(self, number: int, at: str, width: int = 1) -> list[str]:
        """`width` elements along an input's last axis, from a position that is a multiple of it."""
        operand, step = self.kernel.inputs[number], self._vector_width(number, width)
        if not (stride := operand.strides[-1]):
            return self._loaded(f"in{number} + ({at})", operand.dtype, 1) * width
        pointers = (f"in{number} + ({at} + {lane * stride})" for lane in range(0, width, step))
        return [x for pointer in pointers for x in self._loaded(pointer, operand.dtype, step)]

    def _loaded(self, pointer: str, dtype: str, width: int) -> list[str]:
        if width == 1:
            value = f"from_{dtype}(*({pointer}))" if dtype in HALVES else f"*({pointer})"
            return [self.let(value_type(dtype), value)]
        if dtype not in HALVES:
            return self.load_at(pointer, width)
        pairs = self.let(f"uint{width // 2}", f"*(const GLOBAL uint{width // 2} *)({pointer})")
        halves = (f"{pairs}.{x} >> {shift}" for x in "xyzw"[: width // 2] for shift in (0, 16))
        return [self.let("float", f"from_{dtype}({half})") for half in halves]

    def store(self, at: str, values: Sequence[str]) -> None:
        output, step = self.kernel.output, self._vector_width(OUTPUT, len(values))
        for lane in range(0, len(values), step):
            pointer, own = f"out + ({at} + {lane * output.strides[-1]})", values[lane : lane + step]
            if output.dtype not in HALVES:
                self.store_at(pointer, own)
            elif step == 1:
                self.add(f"*({pointer}) = to_{output.dtype}({own[0]}, 0.0f);")
            else:
                pairs = (f"to_{output.dtype}({own[n]}, {own[n + 1]})" for n in range(0, step, 2))
                vector = f"uint{step // 2}"
                self.add(f"*(GLOBAL {vector} *)({pointer}) = make_{vector}({', '.join(pairs)});")
