"""Random kernels of awkward sizes, with the GPU sketch that each is for."""

from dataclasses import replace

from crosstune.kernel.types import Kernel, Operand
from crosstune.space.candidates import Space
from tests.space import kernels


def deep(rng):
    """Long enough for splits, and in whole vectors."""
    m, n, k = rng.choice((1, 9, 40)), rng.choice((4, 36, 64)), rng.choice((132, 256, 1000))
    steps, operands = kernels.epilogue(rng, (m, n), 2)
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


CASES = {
    "matmul": ("gpu_tiled", kernels.matmul),
    "deep": ("gpu_tiled", deep),
    "batched": ("gpu_tiled", kernels.batched),
    "conv": ("gpu_tiled", kernels.direct),
    "dense conv": ("gpu_tiled", _in_vectors(kernels.direct)),
    "window": ("gpu_window", kernels.window),
    "dense window": ("gpu_window", _in_vectors(kernels.window)),
    "rows": ("gpu_rows", kernels.rows),
    "pointwise": ("gpu_pointwise", kernels.rows),
    "gather": ("gpu_gather", kernels.gather),
}


def space_for(case, device, rng):
    sketch, make = CASES[case]
    while sketch not in (space := Space(make(rng), device)).sketches:
        pass
    return space
