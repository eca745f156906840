"""The instructions of each `Dot`. A vector of words is held as float32, whatever is in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from crosstune.kernel.dots import PAIRED, Dot

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr

_VNNI = {8: "x86.avx512.vpdpbusd.256", 16: "x86.avx512.vpdpbusd.512"}
_PMADDWD = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {
    4: "x86.ssse3.pmadd.ub.sw.128",
    8: "x86.avx2.pmadd.ub.sw",
    16: "x86.avx512.pmaddubs.w.512",
}


def spread(b: Builder, dot: Dot, words: Expr, dtype: str) -> list[Expr]:
    """A factor as the instructions take it: as it is, or its even and its odd bytes widened."""
    if dot.parts == 1:
        return [words]
    wide = "uint16" if dtype == "uint8" else "int16"
    pairs, eight = b.let(b.reinterpret(words, wide, 2 * b.lanes)), b.constant(8, wide, 2 * b.lanes)
    even = (
        pairs & b.constant(255, wide, 2 * b.lanes)
        if dtype == "uint8"
        else (pairs << eight) >> eight
    )
    return [b.let(b.reinterpret(x, "int16", 2 * b.lanes)) for x in (even, pairs >> eight)]


def accumulate(
    b: Builder, dot: Dot, sums: Expr, left: Sequence[Expr], right: Sequence[Expr]
) -> Expr:
    if dot.name == "fma":
        return b.fma(left[0], right[0], sums)
    if dot.name == "dpbf16ps":
        return b.bfloat16_call("dot", "float32", sums, left[0], right[0])
    if dot.name in ("pmaddubsw", "pmaddwd16"):
        names, kind = (_PMADDUBSW, "int8") if dot.sums == "int16" else (_PMADDWD, "int16")
        factors = (b.reinterpret(x[0], kind, dot.depth * b.lanes) for x in (left, right))
        return _plus(b, dot, sums, b.intrinsic(names[b.lanes], *factors, like=sums))
    if dot.parts == 1:
        factors = (b.reinterpret(x[0], "int8", 4 * b.lanes) for x in (left, right))
        if dot is PAIRED:
            pairs = b.intrinsic(_PMADDUBSW[b.lanes], *factors, like=_ones(b))
            return _plus(b, dot, sums, _added_in_pairs(b, pairs))
        name = _VNNI[b.lanes] if dot.name == "dpbusd" else "aarch64.neon.sdot"
        return b.intrinsic(name, sums, *factors)
    for x, y in zip(left, right, strict=True):
        if dot.name == "pmaddwd":
            sums = _plus(b, dot, sums, b.intrinsic(_PMADDWD[b.lanes], x, y, like=sums))
        else:
            sums += b.intrinsic("aarch64.neon.saddlp", x * y, like=sums)
    return sums


def _plus(b: Builder, dot: Dot, sums: Expr, products: Expr) -> Expr:
    """Without the fence, LLVM regroups an unrolled loop's integer sums, and spills the tile."""
    words = b.reinterpret(sums + products, "float32", b.lanes)
    return as_sums(b, dot, b.intrinsic("arithmetic.fence", words))


def as_sums(b: Builder, dot: Dot, words: Expr) -> Expr:
    return b.reinterpret(words, dot.sums, b.lanes * (2 if dot.sums == "int16" else 1))


def as_floats(b: Builder, dot: Dot, sums: Expr) -> Expr:
    """Integer sums, of which those of 16 bits are two to a lane."""
    return b.cast(_added_in_pairs(b, sums) if dot.sums == "int16" else sums, "float32")


def _ones(b: Builder) -> Expr:
    return b.constant(1, "int16", 2 * b.lanes)


def _added_in_pairs(b: Builder, shorts: Expr) -> Expr:
    return b.intrinsic(_PMADDWD[b.lanes], shorts, _ones(b), like=b.constant(0, "int32"))
