"""Poolings over regions of interest. The boxes are worked out here, and TVM loops over them."""

from __future__ import annotations

import numpy as np

from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.tensor import Tensor, apply, clip, floats, made, unless, where
from crosstune.graph.nodes import Node

_MOST_SAMPLES = 1 << 12  # Along one side of one bin.


def _images(indices: Tensor, x: Tensor) -> Tensor:
    """The code goes on after a fault, so what it gets is always in range."""
    last = x.shape[0] - 1
    inside = (indices > -1) & (indices < x.shape[0])
    error = f"a box's batch index is not from 0 to {last}"
    return unless(inside.equals(False), error, where(inside, indices, 0).cast("int32"))


def _roi_align(c: Call) -> Tensor:
    from crosstune.frontend.operators import generic  # It loads TVM.

    x, bins = floats(c[0]), (c.attr("output_height", 1), c.attr("output_width", 1))
    usual = "half_pixel" if c.opset >= 16 else "output_half_pixel"
    centred = c.attr("coordinate_transformation_mode", usual) == "half_pixel"
    corners = c[1].reshape(c[2].size, 4).take(np.array([1, 0, 3, 2]), 1)
    starts, ends = (corners * c.attr("spatial_scale", 1.0) - 0.5 * centred).split(2, 1)
    steps = (ends - starts if centred else apply("maximum", ends - starts, 1)) / np.array(bins)
    samples: int | Node = c.attr("sampling_ratio", 0)
    if c.attr("sampling_ratio", 0) <= 0:
        fits = steps <= _MOST_SAMPLES
        counts = where(fits, apply("ceil", apply("maximum", steps, 0)), 0).cast("int32")
        samples = unless(
            fits.equals(False), "a box is not finite, or is far too large", counts
        ).node
    args = x.move(1, -1).node, _images(c[2], x).node, starts.node, steps.node
    shape, by_max = (c[2].size, *bins, x.shape[1]), c.attr("mode", "avg") == "max"
    return made(shape, x.dtype, lambda: generic.roi_align(*args, samples, bins, by_max)).move(-1, 1)


def _max_roi_pool(c: Call) -> Tensor:
    from crosstune.frontend.operators import generic

    x, (index, *corners) = floats(c[0]), c[1].split(5, 1)
    bounds = []
    for axis, bins in enumerate(c.attr("pooled_shape")):
        first, last = (_rounded(corners[n - axis] * c.attr("spatial_scale", 1.0)) for n in (1, 3))
        edges = apply("maximum", last - first + 1, 1) / bins * np.arange(bins + 1)
        for op, part in (("floor", range(bins)), ("ceil", range(1, bins + 1))):
            edge = clip(apply(op, edges.slice(1, part)) + first, 0, x.shape[2 + axis])
            bounds.append(where(edge.equals(edge), edge, 0).cast("int32"))
    top, bottom, left, right = bounds
    args = x.move(1, -1), _images(index.reshape(-1), x), *bounds
    shape = (index.size, top.shape[1], left.shape[1], x.shape[1])
    largest = made(shape, x.dtype, lambda: generic.region_maxima(*(arg.node for arg in args)))
    filled = (top < bottom).reshape(*shape[:2], 1, 1) & (left < right).reshape(
        shape[0], 1, shape[2], 1
    )
    return where(filled, largest, 0).move(-1, 1)


def _rounded(x: Tensor) -> Tensor:
    """Halves go away from zero."""
    return where(x < 0, apply("ceil", x - 0.5), apply("floor", x + 0.5))


CONVERTERS: dict[str, Converter] = {"MaxRoiPool": _max_roi_pool, "RoiAlign": _roi_align}
