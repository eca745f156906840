"""The rare operators that have no sketch, as loops that TVM defines. Importing this loads TVM.

These loops check no index, so their callers have to.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx, topi

from crosstune.graph import ops
from crosstune.graph.nodes import Node
from crosstune.kernel.types import Shape
from crosstune.space.cpu.generic_lowering import describe


def _defined(name: str, define: Callable[..., Any], *args: Node) -> Node:
    inputs = [te.placeholder(x.shape, x.dtype, f"x{n}") for n, x in enumerate(args)]
    result = define(*inputs)
    attrs, flops = describe(te.create_prim_func([*inputs, result]).without_attr("global_symbol"))
    shape = tuple(map(int, result.shape))
    return Node("generic", args, shape, str(result.dtype), attrs | {"name": name, "flops": flops})


def matmul(a: Node, b: Node) -> Node:
    """Of integers."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def define(left: Any, right: Any) -> Any:
        k = te.reduce_axis((0, a.shape[-1]))
        return te.compute(
            (*batch, a.shape[-2], b.shape[-1]),
            lambda *at: te.sum(left(*at[:-1], k) * right(*at[:-2], k, at[-1]), k),
        )

    return _defined("matmul", define, *(ops.broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b)))


def scatter(table: Node, rows: Node, updates: Node, mode: str) -> Node:
    bytes_ = [
        ops.elementwise("cast", x, dtype="uint8") if x.dtype == "bool" else x
        for x in (table, updates)
    ]
    result = _defined(
        "scatter", functools.partial(topi.scatter_nd, mode=mode), bytes_[0], rows, bytes_[1]
    )
    return ops.elementwise("cast", result, dtype=table.dtype)


def roi_align(
    x: Node, images: Node, starts: Node, steps: Node, samples: Node | int, bins: Shape, by_max: bool
) -> Node:
    """With channels last. A box's start, its step from bin to bin and its samples are (y, x)."""

    def define(image: Any, owners: Any, origins: Any, sizes: Any, counts: Any = None) -> Any:
        def element(box: Any, row: Any, column: Any, channel: Any) -> Any:
            grid = [samples if counts is None else counts[box, axis] for axis in range(2)]
            axes = [te.reduce_axis((0, extent)) for extent in grid]
            inside, taps = [], []
            for axis, (place, extent) in enumerate(zip((row, column), x.shape[1:3], strict=True)):
                size, sample = sizes[box, axis], axes[axis].var.astype("float32") + 0.5
                at = (
                    origins[box, axis] + place.astype("float32") * size + sample * size / grid[axis]
                )
                inside.append(tirx.all(at >= -1, at <= extent))
                at = tirx.Select(inside[-1], tirx.min(tirx.max(at, 0.0), extent - 1.0), 0.0)
                low, past = at.astype("int32"), at - tirx.floor(at)
                taps.append(((low, 1 - past), (tirx.min(low + 1, extent - 1), past)))
            corners = (
                image[owners[box], i, j, channel] * (a * b)
                for (i, a), (j, b) in itertools.product(*taps)
            )
            value = functools.reduce(tirx.max if by_max else operator.add, corners)
            return (te.max if by_max else te.sum)(tirx.Select(tirx.all(*inside), value, 0.0), axes)

        shape = (images.size, *bins, x.shape[3])
        totals = te.compute(shape, element)

        def finished(box: Any, row: Any, column: Any, channel: Any) -> Any:
            total = totals[box, row, column, channel]
            count = (
                tirx.const(samples**2)
                if isinstance(samples, int)
                else counts[box, 0] * counts[box, 1]
            )
            return tirx.Select(count > 0, total if by_max else total / count.astype("float32"), 0.0)

        return te.compute(shape, finished)

    grids = [] if isinstance(samples, int) else [samples]
    return _defined("roi_align", define, x, images, starts, steps, *grids)


def region_maxima(x: Node, images: Node, top: Node, bottom: Node, left: Node, right: Node) -> Node:
    """With channels last. The bounds are those of each box's rows and columns of bins."""

    def define(image: Any, owners: Any, *bounds: Any) -> Any:
        def element(box: Any, row: Any, column: Any, channel: Any) -> Any:
            y0, y1, x0, x1 = (
                b[box, at] for b, at in zip(bounds, (row, row, column, column), strict=True)
            )
            i, j = te.reduce_axis((0, y1 - y0)), te.reduce_axis((0, x1 - x0))
            return te.max(image[owners[box], y0 + i, x0 + j, channel], [i, j])

        return te.compute((images.size, top.shape[1], left.shape[1], x.shape[3]), element)

    return _defined("roi_pool", define, x, images, top, bottom, left, right)
