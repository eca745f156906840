"""The scatters that TVM lacks, in terms of those that it has."""

from __future__ import annotations

import math

import numpy as np

from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.tensor import Tensor, apply, constant


def _averaging(c: Call) -> Tensor | None:
    if c.attr("reduction") != "mean":
        return None
    settings = {x.name: c.attr(x.name) for x in c.node.attribute} | {"reduction": "add"}
    data, updates = (c[n].cast("float32" if c[0].dtype == "float32" else "int64") for n in (0, 2))
    ones = [constant(1, x.dtype).broadcast(*x.shape) for x in (data, updates)]
    total, count = (
        c.onnx(c.node.op_type, a, c[1], b, **settings) for a, b in ((data, updates), ones)
    )
    mean = total / count if data.dtype == "float32" else apply("floor_divide", total, count)
    return mean.cast(c[0].dtype)


def _max_unpool(c: Call) -> Tensor:
    x, window = c[0], np.array(c.attr("kernel_shape"))
    pads = np.reshape(c.attr("pads", [0] * 2 * len(window)), (2, -1)).sum(axis=0)
    extents = (np.array(x.shape[2:]) - 1) * c.attr("strides", 1) + window - pads
    shape = c.setting("", 2, [*x.shape[:2], *extents.tolist()])
    zeros = constant(0, x.dtype).broadcast(math.prod(shape))
    return c.onnx("ScatterElements", zeros, c[1].reshape(-1), x.reshape(-1)).reshape(*shape)


CONVERTERS: dict[str, Converter] = {
    "MaxUnpool": _max_unpool,
    "ScatterElements": _averaging,
    "ScatterND": _averaging,
}
