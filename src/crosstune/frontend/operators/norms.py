"""Norms and softmaxes. Every variance is that of values whose mean has been taken off."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from crosstune.frontend.limits import check_nodes
from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.reductions import REDUCTIONS, position_of
from crosstune.frontend.operators.tensor import Tensor, apply, constant, counting, floats, where
from crosstune.frontend.refusal import Refusal

_LARGEST_SHIFT = 1000  # In deviations.


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The centred values, the mean and the variance."""
    mean = floats(x).reduce("mean", axes)
    centred = x - mean
    return centred, mean, (centred * centred).reduce("mean", axes)


def _standardised(x: Tensor, axes: Sequence[int], c: Call) -> Tensor:
    centred, _, variance = _moments(x, axes)
    return centred / apply("sqrt", variance + c.attr("epsilon", 1e-5))


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(*(-1 if axis == min(x.rank - 1, 1) else 1 for axis in range(x.rank)))


def _scaled_by_channel(x: Tensor, c: Call) -> Tensor:
    return x * _by_channel(c[1], x) + _by_channel(c[2], x)


def _batch_norm(c: Call) -> list[Tensor]:
    x, epsilon, momentum = c[0], c.attr("epsilon", 1e-5), c.attr("momentum", 0.9)
    if c.attr("training_mode"):
        centred, *moments = _moments(x, [0, *range(2, x.rank)])
        running = (
            c[n] * momentum + m.reshape(-1) * (1 - momentum) for n, m in enumerate(moments, 3)
        )
        return [_scaled_by_channel(centred / apply("sqrt", moments[1] + epsilon), c), *running]
    gamma, beta, mean, variance = (
        _by_channel(c[n], x) if c[n].rank == 1 else c[n] for n in range(1, 5)
    )
    scale = gamma / apply("sqrt", variance + epsilon)
    # One product and one sum fold into the layer before, but cancel if the mean is large.
    if (
        scale.is_constant
        and mean.is_constant
        and np.abs((mean * scale).value).max() < _LARGEST_SHIFT
    ):
        return [x * scale + (beta - mean * scale)]
    return [(x - mean) * scale + beta]


def _group_norm(c: Call) -> Tensor:
    x, groups = c[0], c.attr("num_groups")
    grouped = x.reshape(x.shape[0], groups, -1, *x.shape[2:])
    y = _standardised(grouped, range(2, grouped.rank), c)
    # Before opset 21, the scale and the bias are those of the groups.
    scale, bias = (c[n].reshape(groups, -1, *[1] * (x.rank - 2)) for n in (1, 2))
    return (y * scale + bias).reshape(*x.shape)


def _mean_variance_norm(c: Call) -> Tensor:
    centred, _, variance = _moments(c[0], [c.axis(axis) for axis in c.attr("axes", (0, 2, 3))])
    return centred / (apply("sqrt", variance) + float(c.attr("epsilon", 1e-9)))


def _layer_norm(
    x: Tensor, axis: int, scale: Tensor, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    """With the mean, and one over the deviation."""
    centred, mean, variance = _moments(x, range(axis, x.rank))
    deviation = apply("sqrt", variance + epsilon)
    y = centred / deviation * scale
    return [y + bias if bias else y, mean, apply("divide", 1, deviation)]


def _standard_layer_norm(c: Call) -> list[Tensor]:
    return _layer_norm(
        c[0], c.axis(c.attr("axis", -1)), c[1], c.optional(2), c.attr("epsilon", 1e-5)
    )


def _skip_layer_norm(c: Call) -> list[Tensor]:
    x = c[0] + c[1] + c[4] if c.optional(4) else c[0] + c[1]
    return [*_layer_norm(x, x.rank - 1, c[2], c.optional(3), c.attr("epsilon", 1e-12)), x]


def _embed_layer_norm(c: Call) -> list[Tensor]:
    """With the length of each sequence, and the sum of the embeddings."""
    batch, length = c[0].shape
    x = c[2].take(c[0], 0) + c[3].take(c.optional(8) or counting(length), 0)
    x = x + c[4].take(c[1], 0) if c.optional(1) else x
    y = _layer_norm(x, 2, c[5], c.optional(6), c.attr("epsilon", 1e-12))[0]
    kept = c[7].equals(1) if c.optional(7) else constant(False).broadcast(batch, 1)
    return [y, kept.cast("int32").reduce("sum", [1], keep=False), x]


def _over_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return x / apply("sqrt", (x * x).reduce("mean", range(axis, x.rank)) + epsilon)


def _rms_norm(c: Call) -> Tensor:
    return _over_rms(c[0], c.axis(c.attr("axis", -1)), c.attr("epsilon", 1e-5)) * c[1]


def _skip_rms_norm(c: Call) -> list[Tensor]:
    if any(c.node.output[1:3]):
        raise Refusal("it gives the statistics that training needs")
    x = c[0] + c[1] + c[3] if c.optional(3) else c[0] + c[1]
    return [_over_rms(x, x.rank - 1, c.attr("epsilon", 1e-12)) * c[2], x, x, x]


def _lp_norm(c: Call) -> Tensor:
    if (p := c.attr("p", 2)) not in (1, 2):
        raise Refusal(f"its p is {p}, and not 1 or 2")
    norm = REDUCTIONS[f"L{p}"](c[0], [c.axis(c.attr("axis", -1))])
    return c[0] / where(norm.equals(0), 1, norm)


def _local_response(c: Call) -> Tensor:
    x, size = c[0], c.attr("size")
    check_nodes(2 * size)
    squares = (x * x).pad(1, (size - 1) // 2, size // 2)
    shifted = (squares.slice(1, range(at, at + x.shape[1])) for at in range(size))
    total = functools.reduce(Tensor.__add__, shifted) * (c.attr("alpha", 1e-4) / size)
    return x / apply("power", total + c.attr("bias", 1.0), c.attr("beta", 0.75))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The maximum's own 1 is left out of the sum, which would round a small rest away."""
    shifted = x - x.reduce("max", [axis])
    top = shifted.equals(0)
    ties = top.cast(x.dtype).reduce("sum", [axis])
    rest = where(top, 0, apply("exp", shifted)).reduce("sum", [axis])
    return shifted - apply("log1p", rest + (ties - 1))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    first = position_of("max", x, axis, last=False)
    return first.equals(counting(x.shape[axis], axis, x.rank, "int32")).cast(x.dtype)


def _along_axis(function: Callable[[Tensor, int], Tensor], c: Call) -> Tensor:
    """Before opset 13, all the axes from that one on count as one."""
    x = c[0]
    if c.opset >= 13:
        return function(x, c.axis(c.attr("axis", -1)))
    axis = c.attr("axis", 1) if c.attr("axis", 1) == x.rank else c.axis(c.attr("axis", 1))
    flat = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    return function(flat, 1).reshape(*x.shape)


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "Hardmax": partial(_along_axis, _hardmax),
    "InstanceNormalization": lambda c: _scaled_by_channel(
        _standardised(c[0], range(2, c[0].rank), c), c
    ),
    "LRN": _local_response,
    "LayerNormalization": _standard_layer_norm,
    "LogSoftmax": partial(_along_axis, _log_softmax),
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "RMSNormalization": _rms_norm,
    "SimplifiedLayerNormalization": _rms_norm,  # ONNX Runtime's, in the standard's domain.
    "Softmax": partial(_along_axis, Tensor.softmax),
    "com.microsoft.EmbedLayerNormalization": _embed_layer_norm,
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_rms_norm,
}
