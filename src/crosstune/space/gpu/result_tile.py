"""Takes a block's results from the tensor cores' registers to the output.

They go through shared memory, where the slices of the depth are combined, and from where adjacent
threads take adjacent pieces. The epilogue's operands are loaded for several pieces at a time. If
that is all of a thread's, they are loaded before the products start, and nothing waits for them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from crosstune.arithmetic import ceil_div
from crosstune.dtypes import HALVES
from crosstune.kernel.types import Kernel
from crosstune.space.gpu.elementwise import Place, evaluate, loaded_inputs
from crosstune.space.gpu.shared_tile import Extent
from crosstune.space.gpu.writer import CodeWriter, value_type

_MOST_HELD = 32  # Registers, for the epilogue's operands.
_MOST_PIECES = 4  # At a time.


class ResultTile:
    def __init__(
        self,
        kernel: Kernel,
        rows: Extent,
        columns: Extent,
        shape: Sequence[int],
        threads: int,
        finishes: bool,
    ) -> None:
        """`shape` counts its slices, rows and columns. It `finishes` if its sums are whole."""
        self._kernel, self._extents, self._threads = kernel, (rows, columns), threads
        slices, self._rows, self._columns = shape
        self.pitch = self._columns + 8  # In floats. It puts four adjacent rows in different banks.
        self.slice_floats = self._rows * self.pitch
        self.size_bytes = 4 * slices * self.slice_floats
        size = self._rows * self._columns
        widest = 8 if kernel.output.dtype in HALVES and size >= 8 * threads else 4
        self.width = next(n for n in (widest, 4, 1) if columns.end % n == 0)
        self.pieces = ceil_div(size // self.width, threads)  # Of one thread.
        self._inputs = loaded_inputs(kernel.epilogue) if finishes else []
        each = self.width * max(len(self._inputs), 1)
        self._together = min(self.pieces, _MOST_PIECES, max(_MOST_HELD // each, 1))
        self.is_early = self._together == self.pieces
        self.held_registers = self.is_early * self.pieces * self.width * len(self._inputs)

    def declare(self, s: CodeWriter) -> None:
        for n in self._inputs:
            c_type = value_type(self._kernel.inputs[n].dtype)
            s.add(f"{c_type} operand{n}[{self._together}][{self.width}];")

    def load_early(self, s: CodeWriter, place: Place, constant: bool) -> None:
        """Its weights, or its other operands."""
        if self.is_early:
            chosen = [n for n in self._inputs if self._kernel.inputs[n].constant == constant]
            self._load(s, place, "0", chosen)

    def _load(self, s: CodeWriter, place: Place, turn: str, numbers: Sequence[int]) -> None:
        with self._pieces_of(s, turn):
            for n in numbers:
                values = s.load(n, place(self._kernel.inputs[n].strides), self.width)
                s.add(" ".join(f"operand{n}[c][{e}] = {x};" for e, x in enumerate(values)))

    def put(self, s: CodeWriter, sums: str, row: str, column: str) -> None:
        """One instruction's results, of the code's `slice`, whose corner is at that place."""
        at = f"slice * {self.slice_floats} + ({row} + lane / 4) * {self.pitch} + {column}"
        for half in range(2):
            pointer = f"(LOCAL float2 *)(shared + {at} + lane % 4 * 2 + {8 * half * self.pitch})"
            s.add(f"*{pointer} = make_float2({sums}[{2 * half}], {sums}[{2 * half + 1}]);")

    @contextmanager
    def each_piece(self, s: CodeWriter, place: Place) -> Iterator[str]:
        """Gives a pointer to the piece in the first slice."""
        with s.loop("turn", ceil_div(self.pieces, self._together), 2):
            if not self.is_early:
                self._load(s, place, "turn", self._inputs)
            with self._pieces_of(s, "turn"):
                yield f"shared + i * {self.pitch} + j"

    def finish(self, s: CodeWriter, place: Place, sums: Sequence[str]) -> None:
        """Applies the epilogue to the piece in hand, and stores it."""
        inputs = {n: [f"operand{n}[c][{e}]" for e in range(self.width)] for n in self._inputs}
        results = evaluate(s, self._kernel.epilogue, sums, inputs)
        s.store(place(self._kernel.output.strides), results)

    @contextmanager
    def _pieces_of(self, s: CodeWriter, turn: str) -> Iterator[None]:
        """The code has a piece's place in the tile as `i` and `j`, and `row` and `column`."""
        across, threads = self._columns // self.width, self._threads
        rows, columns = self._extents
        with s.loop("c", self._together):
            number = f"({turn} * {self._together} + c)"
            if threads % across == 0:
                i, j = f"thread / {across} + {number} * {threads // across}", f"thread % {across}"
            else:
                i, j = (f"(thread + {number} * {threads}) {op} {across}" for op in "/%")
            s.add(
                f"const unsigned i = {i}, j = {j} * {self.width};",
                f"const unsigned row = {rows.first} + i, column = {columns.first} + j;",
            )
            with s.when(
                self._rows * across % (threads * self._together) != 0 and f"i < {self._rows}",
                rows.may_overrun and f"row < {rows.end}",
                columns.may_overrun and f"column < {columns.end}",
            ):
                yield
