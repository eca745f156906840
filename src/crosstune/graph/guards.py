"""Makes the arguments of TVM's own operators safe. They check no index and no divisor."""

from __future__ import annotations

import numpy as np

from crosstune.graph import ops
from crosstune.graph.converters import Call
from crosstune.graph.nodes import Node
from crosstune.kernel.types import Shape


def guarded_arguments(op: str, c: Call) -> list[Node]:
    args = list(c.args)
    if op == "scatter_nd":
        # The importer has already counted negative indices from the end, so one that is still
        # negative must not wrap again.
        negative = ops.elementwise("less", args[1], 0)
        args[1] = ops.elementwise("where", negative, np.iinfo(args[1].dtype).max, args[1])
        args[1] = _checked_tuples(args[1], args[0].shape)
    elif op == "scatter_elements":
        args[1] = _checked(args[1], args[0].shape[int(c.attrs.axis)])
    elif op in ("mod", "floor_mod", "floor_divide") and np.dtype(c.dtype).kind in "iu":
        harmless = ops.elementwise("equal", args[1], 0)
        if op != "floor_divide" and np.dtype(c.dtype).kind == "i":  # x mod -1 is x mod 1.
            harmless = ops.elementwise("maximum", harmless, ops.elementwise("equal", args[1], -1))
        args[1] = ops.elementwise("where", harmless, 1, args[1])
    return args


def _checked(indices: Node, extent: int) -> Node:
    """Looking an index up in 0, 1, 2, ... resolves a negative one and fails on a bad one."""
    return ops.gather(ops.const(np.arange(extent), indices.dtype), indices, 0)


def _checked_tuples(indices: Node, extents: Shape) -> Node:
    last = len(indices.shape) - 1
    columns = (ops.sliced(indices, last, range(i, i + 1)) for i in range(indices.shape[last]))
    return ops.concat([_checked(*pair) for pair in zip(columns, extents, strict=False)], last)
