"""Matrix products, and Einsum and the Fourier transforms in terms of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crosstune.frontend.limits import check_size
from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.tensor import Tensor, constant
from crosstune.frontend.refusal import Refusal


class _Term(NamedTuple):
    tensor: Tensor
    letters: str  # One for each axis.

    def extents(self, letters: str) -> list[int]:
        return [self.tensor.shape[self.letters.index(letter)] for letter in letters]

    def ordered(self, letters: str) -> Tensor:
        return self.tensor.transpose(*map(self.letters.index, letters))

    def grouped(self, batch: str, rows: str, columns: str) -> Tensor:
        sizes = (math.prod(self.extents(letters)) for letters in (rows, columns))
        return self.ordered(batch + rows + columns).reshape(*self.extents(batch), *sizes)


def _gemm(c: Call) -> Tensor:
    a = c[0].move(-1, -2) if c.attr("transA") and c[0].rank > 1 else c[0]
    b = c[1].transpose(1, 0) if c.attr("transB") else c[1]
    y = a @ b
    alpha, beta = c.attr("alpha", 1), c.attr("beta", 1)
    if a.dtype != "float32" and (alpha % 1 or beta % 1):
        raise Refusal("it scales integers by a fraction")
    y = y if alpha == 1 else y * alpha
    return y + (c[2] if beta == 1 else c[2] * beta) if c.optional(2) and beta else y


def _fused_matmul(c: Call) -> Tensor:
    def turned(x: Tensor, side: str) -> Tensor:
        x = x.move(0, -2) if c.attr(f"transBatch{side}") else x
        return x.move(-1, -2) if c.attr(f"trans{side}") and x.rank > 1 else x

    y = turned(c[0], "A") @ turned(c[1], "B")
    return y if (alpha := c.attr("alpha", 1)) == 1 else y * alpha


def _spelt_out(text: str, count: int) -> str:
    """An ellipsis becomes digits and other signs, which line up from the right."""
    return text.replace("...", "".join(chr(ord("@") - n) for n in reversed(range(count))))


def _only(term: _Term, needed: str) -> _Term:
    """Takes the diagonals of repeated letters, and sums over the letters that are not needed."""
    x, letters = term
    for letter in dict.fromkeys(letters):
        while letters.count(letter) > 1:
            x = x.move(letters.rindex(letter), -1).move(letters.index(letter), -1)
            extent = x.shape[-1]
            x = x.reshape(*x.shape[:-2], -1).slice(-1, range(0, extent**2, extent + 1))
            rest = letters.replace(letter, "", 1)
            letters = "".join(rest.rsplit(letter, 1)) + letter
    summed = [axis for axis, letter in enumerate(letters) if letter not in needed]
    return _Term(x.reduce("sum", summed, keep=False), _among(letters, needed))


def _among(letters: str, others: str, wanted: bool = True) -> str:
    return "".join(letter for letter in letters if (letter in others) == wanted)


def _product(a: _Term, b: _Term, needed: str) -> _Term:
    a, b = _only(a, b.letters + needed), _only(b, a.letters + needed)
    shared = _among(a.letters, b.letters)
    batch, depth = _among(shared, needed), _among(shared, needed, False)
    rows, columns = _among(a.letters, shared, False), _among(b.letters, shared, False)
    result = a.grouped(batch, rows, depth) @ b.grouped(batch, depth, columns)
    shape = *result.shape[:-2], *a.extents(rows), *b.extents(columns)
    return _Term(result.reshape(*shape), batch + rows + columns)


def _einsum(c: Call) -> Tensor:
    left, arrow, right = c.attr("equation").replace(" ", "").partition("->")
    pairs = list(zip(c.tensors, left.split(","), strict=True))
    hidden = [x.rank - len(text.replace("...", "")) for x, text in pairs]
    terms = [_Term(x, _spelt_out(text, n)) for (x, text), n in zip(pairs, hidden, strict=True)]
    once = "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    result, term = _spelt_out(right if arrow else "..." + once, max(hidden)), terms[0]
    for number, other in enumerate(terms[1:], 2):
        term = _product(term, other, result + "".join(x.letters for x in terms[number:]))
    return _only(term, result).ordered(result)


def _times_complex(x: Tensor, factors: np.ndarray, parts: Sequence[int] = (0, 1)) -> Tensor:
    """`x` is real or complex by its last axis, and its axis before that is summed over."""
    by_part = np.stack([factors, factors * 1j], axis=1)[:, : x.shape[-1]]
    matrix = np.stack([by_part.real, by_part.imag], axis=-1)[..., parts]
    flat = x.reshape(-1, x.shape[-2] * x.shape[-1]) @ matrix.reshape(-1, matrix[0, 0].size)
    return flat.reshape(*x.shape[:-2], factors.shape[1], len(parts))


def _rotations(rows: int, columns: int, length: int) -> np.ndarray:
    check_size((rows, columns, 4))
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    return np.asarray(np.exp(-2j * np.pi * turns))


def _dft(c: Call) -> Tensor:
    axis = c.axis(c.number("axis", 2, -2 if c.opset >= 20 else 1))
    x, inverse, half = c[0].move(axis, -2), c.attr("inverse"), c.attr("onesided")
    to_real = inverse and half
    length = c.number("", 1, 2 * (x.shape[-2] - 1) if to_real else x.shape[-2])
    count = min(x.shape[-2], length // 2 + 1 if to_real else length)
    factors = _rotations(count, length // 2 + 1 if half and not inverse else length, length)
    factors = factors.conj() / length if inverse else factors
    if to_real:  # Each frequency but the two ends also stands for its mirror image.
        factors[1 : (length + 1) // 2] *= 2
    y = _times_complex(x.slice(-2, range(count)), factors, (0,) if to_real else (0, 1))
    return y.move(-2, axis)


def _stft(c: Call) -> Tensor:
    signal, step, window = c[0], c.number("", 1), c.optional(2)
    length = c.number("", 3, window.size if window else signal.shape[1])
    starts = np.arange(0, signal.shape[1] - length + 1, step)
    frames = signal.take(starts[:, None] + np.arange(length), 1)
    frames *= (window or constant([1], signal.dtype)).reshape(-1, 1)
    bins = length // 2 + 1 if c.attr("onesided", 1) else length
    return _times_complex(frames, _rotations(length, bins, length))


CONVERTERS: dict[str, Converter] = {
    "DFT": _dft,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": lambda c: c[0] @ c[1],
    "STFT": _stft,
    "com.microsoft.FusedMatMul": _fused_matmul,
}
