"""Sketches run microkernels of several rows and columns, here made of ordinary instructions."""

import platform
import random
from contextlib import contextmanager

import pytest
from tvm import tirx

from crosstune.compiler import toolchain
from crosstune.compiler.codegen import compile_program
from crosstune.kernel.dots import DOTS, best_dot
from crosstune.kernel.types import Kernel, Operand
from crosstune.measure import testbed
from crosstune.measure.host import host_device
from crosstune.runtime.native import Library
from crosstune.space.candidates import Space, phase_symbols, plan_for
from crosstune.space.cpu.builder import Pointer
from crosstune.space.cpu.microkernel import MICROKERNELS, Microkernel
from tests.space import narrow
from tests.space.cpu import guarded

ISA = "aarch64" if platform.machine() == "aarch64" else "x86-64-v2"  # Both have four lanes.
DOT = best_dot("int8", ISA, ())


def add_byte_products(b, sums, left, right):
    """In each lane, the four bytes of one word times those of another."""

    def byte(words, number, dtype):
        wide = "uint32" if dtype == "uint8" else "int32"
        top = b.reinterpret(words, wide) << b.constant(24 - 8 * number, wide)
        return b.reinterpret(top >> b.constant(24, wide), "int32")

    return sum((byte(left, n, DOT.left) * byte(right, n, "int8") for n in range(4)), sums)


def left_word(b, at, stride, word, count):
    """One word of a row that has `count` bytes, in every lane."""
    members = min(count - 4 * word, 4)
    return b.load_words(at + 4 * word * stride, members, stride) if members > 0 else b.constant(0.0)


class TwoByTwo(Microkernel):
    """As Arm's smmla: one register has 2x2 sums, and another two rows or columns of 8 bytes."""

    @contextmanager
    def holding(self, b, sums):
        pairs = [sums[row : row + 2] for row in range(0, len(sums), 2)]
        blocks = [
            [
                b.register(b.shuffle([upper.value, lower.value], [at, at + 1, at + 4, at + 5]))
                for upper, lower in zip(pair[0], pair[-1], strict=True)
                for at in (0, 2)
            ]
            for pair in pairs
        ]
        yield blocks
        for pair, held in zip(pairs, blocks, strict=True):
            for at, row in zip((0, 2), pair, strict=False):
                for v, vector in enumerate(row):
                    halves = [block.value for block in held[2 * v : 2 * v + 2]]
                    vector.set(b.shuffle(halves, [at, at + 1, at + 4, at + 5]))

    def load_left(self, b, at, strides, rows, count):
        starts = at, at + (rows - 1) * strides[0]
        words = [left_word(b, start, strides[1], n, count) for start in starts for n in (0, 1)]
        return [b.shuffle([b.let(word) for word in words], [0, 4, 8, 12])]


def two_by_two(b, sums, left, right):
    for word in (0, 1):
        rows = b.shuffle([left], [word, word, word + 2, word + 2])
        columns = b.shuffle([right], [word, word + 2, word, word + 2])
        sums = b.let(add_byte_products(b, sums, rows, columns))
    return sums


def tile_register(b):
    """16 rows of 16 words, in memory."""
    buffer = tirx.decl_buffer((b.index(256),), "float32", scope="local", layout=None)
    b.emit(tirx.AllocBuffer(buffer))
    return Pointer(b, buffer, b.index(0))


class SixteenBySixteen(Microkernel):
    """As AMX: sums and factors are in tiles of their own, which are loaded and stored by rows."""

    @contextmanager
    def holding(self, b, sums):
        blocks = [[tile_register(b) for _ in sums[0][::4]] for _ in sums[::16]]
        places = [
            (vector, blocks[row // 16][v // 4] + (row % 16 * 16 + v % 4 * 4))
            for row, vectors in enumerate(sums)
            for v, vector in enumerate(vectors)
        ]
        for vector, place in places:
            b.store(place, b.reinterpret(vector.value, "float32"))
        yield blocks
        for vector, place in places:
            vector.set(b.reinterpret(b.load(place), "int32"))

    def load_left(self, b, at, strides, rows, count):
        tile = tile_register(b)
        with b.loop(0, rows) as row:
            for word in range(16):
                value = left_word(b, at + row * strides[0], strides[1], word, count)
                b.store(tile + row * 16 + word, b.let(value), 1)
        return tile, rows

    def load_right(self, b, at, stride, columns):
        return at, stride

    def multiply(self, b, sums, first, second):
        (left, rows), (right, stride) = first, second
        with b.loop(0, rows) as row, b.loop(0, 16) as word, b.loop(0, 4) as v:
            place = sums + row * 16 + v * 4
            x, y = b.load(left + row * 16 + word, stride=0), b.load(right + word * stride + v * 4)
            total = self.code(b, b.reinterpret(b.load(place), "int32"), x, y)
            b.store(place, b.reinterpret(total, "float32"))


SMALL = TwoByTwo(DOT, two_by_two, rows=2, columns=2, step_words=2, packed_words=2)
LARGE = SixteenBySixteen(DOT, add_byte_products, rows=16, columns=16, step_words=16)


def assert_right(micro, space, sketch, rng, monkeypatch):
    """It compiles afresh, since stored code would be that of the usual microkernel."""
    blocks, multiply = [], type(micro).multiply
    monkeypatch.setattr(type(micro), "multiply", lambda *args: blocks.append(multiply(*args)))
    kernel, device, candidate = space.kernel, space.device, space.sample(rng, sketch)
    program = plan_for(kernel, device, candidate).program()
    symbols = phase_symbols(kernel, candidate, len(program.phases))
    library = Library(toolchain.link(ISA, [compile_program(program, kernel, device, symbols)]))
    bed, run = testbed.Testbed(kernel), guarded.runner(device, program, library, symbols)
    inputs = list(bed.inputs)
    for number, packing in program.packings.items():
        inputs[number] = bed.packed(number, packing)
    bed.clear_output()
    bed.output[:] = run(inputs, bed.output, True, bed)
    assert blocks and bed.fault() is None, f"{kernel}\n{candidate}"


@pytest.mark.parametrize("sketch", ["matmul", "matmul_rows", "split_depth", "expand"])
def test_a_two_by_two_microkernel_is_right_on_an_awkward_kernel(sketch, monkeypatch):
    rng = random.Random(sketch)
    monkeypatch.setitem(MICROKERNELS, DOT, SMALL)
    space = narrow.space_for(sketch, "int8", host_device(ISA, 2), rng).pinned(sketch, {"unroll": 1})
    assert_right(SMALL, space, sketch, rng, monkeypatch)


@pytest.mark.parametrize(
    ("micro", "shape", "decisions"),
    [
        (SMALL, (8, 512, 16), {"rows": 4, "vectors": 2, "unroll": 2, "block": 64}),
        (SMALL, (3, 203, 13), {"rows": 3, "vectors": 2, "unroll": 2, "prefetch_panels": 1}),
        (LARGE, (32, 512, 32), {"rows": 16, "vectors": 4, "unroll": 2, "block": 64}),
        (LARGE, (19, 203, 41), {"rows": 19, "vectors": 8, "unroll": 2, "prefetch_panels": 1}),
    ],
    ids=["2x2", "2x2, short on every side", "16x16", "16x16, short on every side"],
)
def test_a_tile_covers_its_sums_with_a_microkernel(micro, shape, decisions, monkeypatch):
    monkeypatch.setitem(MICROKERNELS, DOT, micro)
    monkeypatch.setattr(type(micro), "registers", lambda *args: 0)
    rows, depth, columns = shape
    inputs = Operand.dense((rows, depth), DOT.left), Operand.dense((depth, columns), "int8", True)
    attrs = ("dot", DOT.name), ("precision", "int8")
    kernel = Kernel("matmul", inputs, Operand.dense((rows, columns), "int32"), attrs)
    space = Space(kernel, host_device(ISA, 2)).pinned("matmul", decisions)
    assert_right(micro, space, "matmul", random.Random(0), monkeypatch)


def test_every_dot_has_a_microkernel():
    assert set(MICROKERNELS) == set(DOTS.values())
