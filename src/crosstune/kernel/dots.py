"""The inner step of a CPU's products, in each precision and on each kind of CPU.

Every step reads 32-bit words along the depth: one float, two bfloat16 or four bytes. So sketches
and packings differ between precisions only in how many elements a word holds.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from crosstune.arithmetic import ceil_div
from crosstune.kernel.types import Kernel


class Dot(NamedTuple):
    """sums[lane] += left . right[lane], where both are words."""

    name: str
    precision: str  # The type of the right factor, too.
    left: str  # The type of the left factor.
    sums: str
    depth: int  # Elements in a word.
    extension: str = ""  # What it needs beyond the target's own instructions.
    instructions: int = 1
    parts: int = 1  # Registers that a word is spread over.

    def words(self, elements: int) -> int:
        return ceil_div(elements, self.depth)


_DOTS = (
    Dot("fma", "float32", "float32", "float32", 1),
    Dot("dpbf16ps", "bfloat16", "bfloat16", "float32", 2, "bf16"),
    Dot("dpbusd", "int8", "uint8", "int32", 4, "vnni"),
    Dot("sdot", "int8", "int8", "int32", 4, "dotprod"),
    # These widen to 16 bits first. `pmaddubsw` would be quicker, but it saturates.
    Dot("pmaddwd", "int8", "uint8", "int32", 4, instructions=4, parts=2),
    Dot("sadalp", "int8", "int8", "int32", 4, instructions=4, parts=2),
    # For weights in blocks. With 4 bits, a whole block's products fit into sums of 16.
    Dot("pmaddubsw", "int4", "int8", "int16", 4, instructions=2),
    Dot("pmaddwd16", "int8", "int16", "int32", 2, instructions=2),
)
DOTS = {dot.name: dot for dot in _DOTS}
FLOAT = DOTS["fma"]


def dot_of(kernel: Kernel) -> Dot:
    return DOTS[str(dict(kernel.attrs).get("dot", FLOAT.name))]


def best_dot(precision: str, isa: str, extensions: Collection[str]) -> Dot | None:
    """None if such a CPU cannot multiply in that precision."""
    for dot in _DOTS:
        if dot.precision == precision and dot.extension in extensions:
            return dot
    return {"float32": FLOAT, "int8": DOTS["sadalp" if isa == "aarch64" else "pmaddwd"]}.get(
        precision
    )


def block_dot(precision: str, isa: str, extensions: Collection[str]) -> Dot:
    """For weights in blocks, which any CPU can widen to floats if it has nothing better."""
    if precision not in ("int8", "int4"):
        return best_dot(precision, isa, extensions) or FLOAT
    if (dot := best_dot("int8", isa, extensions)) and dot.extension:
        return dot
    return FLOAT if isa == "aarch64" else DOTS["pmaddubsw" if precision == "int4" else "pmaddwd16"]


def extensions_of(kernel: Kernel) -> set[str]:
    """Those that its code may use. `rounds_with` names one for storing bfloat16."""
    return {dot_of(kernel).extension, str(dict(kernel.attrs).get("rounds_with", ""))} - {""}
