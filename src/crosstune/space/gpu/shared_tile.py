"""A tile of a matrix in shared memory, laid out for tensor cores.

A tile is made of lines, which run the way that the matrix is dense in memory. They are cut into
panels of up to 128 bytes. Within a panel, the 16-byte pieces of each line are permuted by the
line's number. With this swizzle, the same piece of eight lines lies in eight sets of banks.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from crosstune.arithmetic import ceil_div, round_up
from crosstune.dtypes import HALVES, itemsize, storage_of
from crosstune.kernel.types import Kernel
from crosstune.space.gpu.writer import VECTOR_BYTES, CodeWriter, all_of, is_aligned

STEP_BYTES = 32  # The depth of one instruction.
SIDE = 16  # The rows, or the columns, of one fragment.
_SWIZZLE_PERIOD = 1024
_MOST_UNROLLED = 16  # Copies.


def step_depth(precision: str) -> int:
    return STEP_BYTES // itemsize(storage_of(precision))


class Extent(NamedTuple):
    """Where a tile starts along an axis of its matrix, and where that axis ends."""

    first: str
    end: int
    may_overrun: bool


class SharedTile:
    """`outer` counts its rows if it is a product's left factor, and its columns if not."""

    def __init__(
        self, kernel: Kernel, number: int, outer: int, depth: int, along_depth: bool, run: int
    ) -> None:
        """It holds a part of the input `number`, whose lines have `product.run_length` `run`."""
        self.number, self.along_depth = number, along_depth
        self.dtype = storage_of(kernel.precision)
        self.item_bytes = itemsize(self.dtype)
        self.lines, self.length = (outer, depth) if along_depth else (depth, outer)
        self.panel_bytes = math.gcd(128, self.length * self.item_bytes)
        self.size_bytes = round_up(outer * depth * self.item_bytes, _SWIZZLE_PERIOD)
        as_it_is = kernel.inputs[number].dtype == self.dtype and is_aligned(kernel, number)
        self.width = min(run, VECTOR_BYTES // self.item_bytes) if as_it_is else 1  # Of a copy.
        # Otherwise a copy goes through a register, and the thread waits for it.
        self.is_asynchronous = self.width * self.item_bytes >= 4

    def copies(self, threads: int) -> int:
        return ceil_div(self.lines * self.length // self.width, threads)

    def byte(self, line: str, position: str, skipped: str = "0") -> str:
        """Of an element. `skipped` is a multiple of 8 more lines, which the swizzle ignores."""
        size, along = self.panel_bytes, f"({position}) * {self.item_bytes}"
        swizzle = f"({line}) / {128 // size} % {size // 16} * 16"
        panel = f"{along} / {size} * {self.lines * size}"
        return f"({panel} + (({line}) + ({skipped})) * {size} + ({along} % {size} ^ {swizzle}))"

    def fill(
        self,
        s: CodeWriter,
        base: str,
        threads: int,
        extents: tuple[Extent, Extent],
        source: Callable[[str, str], tuple[str, str]],
    ) -> None:
        """All threads copy it to the byte `base`, with zeros beyond the matrix.

        `extents` are the outer one and the depth's. From a place along each, `source` gives an
        element's offset and the condition on which it is not padding.
        """
        across, count = self.length // self.width, self.copies(threads)
        with s.loop("c", count, _MOST_UNROLLED):
            # Spelt out where it can be, so that the compiler sees what all copies share.
            even = threads % (8 * across) == 0
            piece, skipped = ("thread", f"c * {threads // across}") if even else ("piece", "0")
            s.add(
                f"const unsigned piece = thread + c * {threads};",
                f"const unsigned line = {piece} / {across};",
                f"const unsigned position = {piece} % {across} * {self.width};",
            )
            order = slice(None, None, 1 if self.along_depth else -1)
            within = zip(extents, (f"line + {skipped}", "position")[order], strict=True)
            places = [s.let("unsigned", f"{x.first} + {at}") for x, at in within]
            at, unpadded = source(*places)
            inside = (
                x.may_overrun and f"{p} < {x.end}" for x, p in zip(extents, places, strict=True)
            )
            valid = s.let("bool", all_of(*inside, unpadded))
            to = f"{base} + {self.byte('line', 'position', skipped)}"
            end = extents[self.along_depth].end
            rest = (
                f"min({end} - {places[self.along_depth]}, {self.width}u)"
                if end % self.width
                else None
            )
            with s.when(count * threads > self.lines * across and f"piece < {self.lines * across}"):
                self._copy(s, to, f"({valid} ? {at} : 0)", valid, rest)

    def _copy(self, s: CodeWriter, to: str, at: str, valid: str, rest: str | None) -> None:
        if self.is_asynchronous:
            read = f"{valid} ? {rest or self.width} * {self.item_bytes} : 0"
            s.add(f"COPY({self.width * self.item_bytes}, {to}, in{self.number} + {at}, {read});")
        else:
            (value,) = s.load(self.number, at)
            s.add(
                f"SHARED(unsigned short, {to}) = to_{self.dtype}({valid} ? {value} : 0.0f, 0.0f);"
            )

    def load_fragment(
        self, s: CodeWriter, to: str, base: str, outer: str, step: str, right: bool
    ) -> None:
        """Sixteen rows from `outer` on, or two sets of eight columns, into the four words `to`."""
        low, high = "lane / 8 % 2", "lane / 16"
        outer_half, depth_half = (high, low) if right else (low, high)
        depth = STEP_BYTES // self.item_bytes
        if self.along_depth:
            position = f"({step}) * {depth} + {depth_half} * {depth // 2}"
            byte = self.byte("lane % 8", position, f"{outer} + {outer_half} * 8")
            s.add(f"LOAD_MATRICES({to}, {base} + {byte});")
        elif self.dtype in HALVES:
            skipped = f"({step}) * 16 + {depth_half} * 8"
            byte = self.byte("lane % 8", f"{outer} + {outer_half} * 8", skipped)
            s.add(f"LOAD_TRANSPOSED({to}, {base} + {byte});")
        else:
            self.load_words(s, to, base, outer, step, right, ("lane % 4", "lane % 4 + 4"))

    def load_words(
        self,
        s: CodeWriter,
        to: str,
        base: str,
        outer: str,
        step: str,
        right: bool,
        depths: tuple[str, str],
    ) -> None:
        """A fragment of floats whose lines run across the depth, which no instruction transposes.

        A lane takes these two of a step's eight depths.
        """
        for word in range(4):
            outer_half, depth_half = divmod(word, 2)[:: 1 if right else -1]
            position = f"{outer} + {8 * outer_half} + lane / 4"
            byte = self.byte(depths[depth_half], position, f"({step}) * 8")
            s.add(f"{to}[{word}] = SHARED(unsigned, {base} + {byte});")

    def descriptor(self, base: str, outer: str, step: str) -> str:
        """What a warpgroup's instruction finds its lines by. They run along the depth."""
        along, size = f"({step}) * {STEP_BYTES}", self.panel_bytes
        byte = f"{along} / {size} * {self.lines * size} + {along} % {size} + ({outer}) * {size}"
        return f"DESCRIPTOR({base} + {byte}, {size})"
