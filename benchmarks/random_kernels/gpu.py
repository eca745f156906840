"""Random kernels of awkward sizes, with the GPU sketch that each is for."""

import math
from dataclasses import replace

from benchmarks.random_kernels import cpu
from crosstune.arithmetic import round_up
from crosstune.dtypes import HALVES, ROUNDING
from crosstune.kernel.geometry import factors
from crosstune.kernel.types import Kernel, Operand
from crosstune.space.candidates import Space


def deep(rng):
    """Long enough for splits, and in whole vectors."""
    m, n, k = rng.choice((1, 9, 40)), rng.choice((4, 36, 64)), rng.choice((132, 256, 1000))
    steps, operands = cpu.epilogue(rng, (m, n), 2)
    inputs = Operand.dense((m, k)), Operand.dense((k, n), constant=True), *operands
    return Kernel("matmul", inputs, Operand.dense((m, n)), epilogue=steps)


def _dense(operand):
    whole = all(stride or n == 1 for n, stride in zip(operand.shape, operand.strides, strict=True))
    return Operand.dense(operand.shape, operand.dtype, operand.constant) if whole else operand


def _in_vectors(make):
    def made(rng):
        while (kernel := make(rng)).inputs[0].shape[-1] % 4 or kernel.output.shape[-1] % 4:
            pass
        return replace(
            kernel, inputs=tuple(map(_dense, kernel.inputs)), output=_dense(kernel.output)
        )

    return made


def _stored(rng, operand, precision, usually):
    """In the precision's own type or in float32, which a half type's kernel rounds as it reads."""
    narrow = operand.dtype == "float32" and precision in HALVES and rng.random() < usually
    return replace(operand, dtype=precision) if narrow else operand


def _by_filter(weights):
    """As the graph lays weights out: each column's depth in one padded line."""
    *window, columns = weights.shape
    pitch = round_up(math.prod(window), 8)
    return replace(weights, strides=(*Operand.dense(tuple(window)).strides, pitch * (columns > 1)))


def _narrowed(make, precisions=("tf32", *HALVES)):
    def made(rng):
        kernel, precision = make(rng), rng.choice(precisions)
        count = len(factors(kernel))
        inputs = [
            _stored(rng, x, precision, 0.85 if n < count else 0.5)
            for n, x in enumerate(kernel.inputs)
        ]
        if count == 2 and inputs[1].constant and rng.random() < 0.8:
            inputs[1] = _by_filter(inputs[1])
        attrs = (*kernel.attrs, ("precision", precision)) if count else kernel.attrs
        output = _stored(rng, kernel.output, precision, 0.7)
        return replace(kernel, inputs=tuple(inputs), output=output, attrs=attrs)

    return made


def tall(rng):
    """With the rows for a warpgroup, and lines in whole vectors or just short of them."""
    m, n, k = rng.choice((33, 64, 130)), rng.choice((8, 40, 64, 99)), rng.choice((24, 61, 128, 400))
    steps, operands = cpu.epilogue(rng, (m, n), 2)
    inputs = Operand((m, k), (round_up(k, 8), 1)), Operand.dense((k, n), constant=True), *operands
    return Kernel("matmul", inputs, Operand.dense((m, n)), epilogue=steps)


def transposed(rng):
    """Both factors are dense across the depth."""
    m, n, k = rng.choice((8, 36, 72)), rng.choice((6, 24, 64)), rng.choice((5, 32, 70))
    inputs = Operand((2, m, k), (m * k, 1, m)), Operand.dense((2, k, n))
    return Kernel("matmul", inputs, Operand.dense((2, m, n)))


CASES = {
    "matmul": ("gpu_tiled", cpu.matmul),
    "deep": ("gpu_tiled", deep),
    "batched": ("gpu_tiled", cpu.batched),
    "conv": ("gpu_tiled", cpu.direct),
    "dense conv": ("gpu_tiled", _in_vectors(cpu.direct)),
    "window": ("gpu_window", cpu.window),
    "dense window": ("gpu_window", _in_vectors(cpu.window)),
    "rows": ("gpu_rows", cpu.rows),
    "pointwise": ("gpu_pointwise", cpu.rows),
    "gather": ("gpu_gather", cpu.gather),
    "top_k": ("gpu_top_k", cpu.top_k),
    "tensor matmul": ("gpu_tensor", _narrowed(cpu.matmul)),
    "tensor deep": ("gpu_tensor", _narrowed(deep)),
    "tensor batched": ("gpu_tensor", _narrowed(cpu.batched)),
    "tensor transposed": ("gpu_tensor", _narrowed(transposed)),
    "tensor conv": ("gpu_tensor", _narrowed(cpu.direct)),
    "tensor dense conv": ("gpu_tensor", _narrowed(_in_vectors(cpu.direct))),
    "warpgroup": ("gpu_warpgroup", _narrowed(tall)),
    "warpgroup conv": ("gpu_warpgroup", _narrowed(_in_vectors(cpu.direct))),
    "attention": ("gpu_attention", cpu.attention),
    "half attention": ("gpu_attention", _narrowed(cpu.attention)),
    "dense attention": (
        "gpu_attention",
        _narrowed(_in_vectors(cpu.attention), tuple(ROUNDING)),
    ),
    "half window": ("gpu_window", _narrowed(_in_vectors(cpu.window), HALVES)),
    "half rows": ("gpu_rows", _narrowed(cpu.rows, HALVES)),
    "half pointwise": ("gpu_pointwise", _narrowed(_in_vectors(cpu.rows), HALVES)),
}


def space_for(case, device, rng):
    sketch, make = CASES[case]
    while sketch not in (space := Space(make(rng), device)).sketches:
        pass
    return space


def sampled(case, device, rng):
    """A space, and a candidate of the case's own sketch."""
    space = space_for(case, device, rng)
    return space, space.sample(rng, CASES[case][0])
