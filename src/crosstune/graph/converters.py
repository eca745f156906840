"""Relax operators as nodes. A converter gives None for a form that is left to the generic path."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from crosstune.graph import ops
from crosstune.graph.nodes import Node
from crosstune.graph.ops import elementwise
from crosstune.kernel.types import Shape


class Call(NamedTuple):
    """A Relax call whose tensors have become nodes, and whose other arguments plain values."""

    args: list[Any]
    attrs: Any
    shape: Shape
    dtype: str

    def ints(self, name: str) -> Shape:
        return tuple(int(value) for value in getattr(self.attrs, name))

    def axes(self, name: str) -> Shape:
        every = getattr(self.attrs, name) is None
        return tuple(range(len(self.args[0].shape))) if every else self.ints(name)


Converter = Callable[[Call], Node | list[Node] | None]


def _float_only(convert: Converter) -> Converter:
    return lambda c: convert(c) if c.args[0].dtype == "float32" else None


def _direct(op: str, swap: bool = False) -> Converter:
    return lambda c: elementwise(op, *(reversed(c.args) if swap else c.args))


def _logical(op: str) -> Converter:
    return lambda c: elementwise(op, *c.args) if c.dtype == "bool" else None


def _reduction(op: str) -> Converter:
    def convert(c: Call) -> Node | None:
        x, axes = c.args[0], c.axes("axis")
        if x.dtype == "bool":
            return None
        return ops.reshape(ops.mean(x, axes) if op == "mean" else ops.reduce(op, x, axes), c.shape)

    return convert


def _power(c: Call) -> Node:
    x, exponent = c.args
    if exponent.scalar in (1, 2, 3, 4):
        product = functools.partial(elementwise, "multiply")
        return ops.broadcast(functools.reduce(product, [x] * int(exponent.scalar)), c.shape)
    return elementwise("power", x, exponent)


def _clip(c: Call) -> Node:
    x, low, high = c.args
    x = x if low == -math.inf else elementwise("maximum", x, low)
    return x if high == math.inf else elementwise("minimum", x, high)


def _leaky(x: Node, slope: Node | float) -> Node:
    return elementwise("where", elementwise("less", x, 0), elementwise("multiply", x, slope), x)


def _along(vector: Node, axis: int, rank: int) -> Node:
    return ops.reshape(vector, [vector.size if a == axis % rank else 1 for a in range(rank)])


def _gelu_tanh(c: Call) -> Node:
    x, scale = c.args[0], math.sqrt(2 / math.pi)
    square = elementwise("multiply", elementwise("multiply", x, x), 0.044715 * scale)
    tanh = elementwise("tanh", elementwise("multiply", x, elementwise("add", square, scale)))
    return elementwise("multiply", elementwise("multiply", x, 0.5), elementwise("add", tanh, 1))


def _batch_norm(c: Call) -> list[Node] | None:
    if c.attrs.training or not (c.attrs.center and c.attrs.scale):
        return None
    x = c.args[0]
    gamma, beta, mean, variance = (_along(v, c.attrs.axis, len(x.shape)) for v in c.args[1:])
    deviation = elementwise("sqrt", elementwise("add", variance, c.attrs.epsilon))
    scale = elementwise("divide", gamma, deviation)
    shift = elementwise("subtract", beta, elementwise("multiply", mean, scale))
    return [elementwise("add", elementwise("multiply", x, scale), shift), *c.args[3:]]


def _scaled_to_unit(x: Node, axes: Shape, epsilon: float) -> Node:
    power = ops.mean(elementwise("multiply", x, x), axes)
    return elementwise("divide", x, elementwise("sqrt", elementwise("add", power, epsilon)))


def _trailing_axes(c: Call) -> Shape | None:
    """A norm's axes, if they are the last ones, against which its weights broadcast."""
    rank = len(c.shape)
    axes = tuple(axis % rank for axis in c.ints("axes"))
    return axes if axes == tuple(range(rank - len(axes), rank)) else None


def _layer_norm(c: Call) -> Node | None:
    (x, gamma, beta), axes = c.args, _trailing_axes(c)
    if not axes or not (c.attrs.center and c.attrs.scale):
        return None
    normal = _scaled_to_unit(elementwise("subtract", x, ops.mean(x, axes)), axes, c.attrs.epsilon)
    return elementwise("add", elementwise("multiply", normal, gamma), beta)


def _rms_norm(c: Call) -> Node | None:
    axes = _trailing_axes(c)
    if not axes:
        return None
    return elementwise("multiply", _scaled_to_unit(c.args[0], axes, c.attrs.epsilon), c.args[1])


def _log_softmax(c: Call) -> Node:
    x, axes = c.args[0], [c.attrs.axis]
    shifted = elementwise("subtract", x, ops.reduce("max", x, axes))
    # The maximum's own 1 is left out of the sum, which would round a small rest away.
    top = elementwise("equal", shifted, 0)
    ties = ops.reduce("sum", elementwise("cast", top, dtype=x.dtype), axes)
    rest = ops.reduce("sum", elementwise("where", top, 0, elementwise("exp", shifted)), axes)
    rest = elementwise("add", rest, elementwise("subtract", ties, 1))
    total = elementwise("add", rest, 1)
    lost = elementwise("subtract", rest, elementwise("subtract", total, 1))
    logarithm = elementwise("add", elementwise("log", total), elementwise("divide", lost, total))
    return elementwise("subtract", shifted, logarithm)


def _matmul(c: Call) -> Node:
    a, b = c.args
    b = ops.reshape(b, (b.size, 1)) if len(b.shape) == 1 else b
    return ops.reshape(ops.matmul(ops.with_rank(a, max(2, len(a.shape))), b), c.shape)


def _windowed(
    c: Call,
    x: Node,
    pads: Shape,
    window: Shape,
    make: Callable[[Node, Shape, dict[str, Any]], Node],
) -> Node:
    """Runs a 1-D or 2-D window with channels last, a 1-D one as a single row."""
    rank = len(c.shape)
    to_last = (0, *range(2, rank), 1)
    lift = (1,) * (4 - rank)
    attrs = {
        "window": lift + window,
        "strides": lift + c.ints("strides"),
        "dilations": lift + c.ints("dilation"),
        "pads": (0,) * (4 - rank) + pads[: rank - 2],
    }
    x = ops.reshape(ops.transpose(x, to_last), (x.shape[0], *lift, *x.shape[2:], x.shape[1]))
    result = make(x, (c.shape[0], *lift, *c.shape[2:], c.shape[1]), attrs)
    result = ops.reshape(result, [c.shape[axis] for axis in to_last])
    return ops.transpose(result, ops.inverse(to_last))


def _conv(c: Call) -> Node | None:
    weight = c.args[1]
    if weight.op != "const" or not c.attrs.data_layout.startswith("NC"):
        return None

    def make(x: Node, shape: Shape, attrs: dict[str, Any]) -> Node:
        filters = ops.reshape(weight, (*weight.shape[:2], *attrs["window"]))
        filters = ops.transpose(filters, (2, 3, 1, 0))
        if attrs["window"] == (1, 1) and c.attrs.groups == 1 and not any(c.ints("padding")):
            for axis, stride in enumerate(attrs["strides"], 1):
                x = ops.sliced(x, axis, range(0, x.shape[axis], stride))
            return ops.matmul(x, filters)
        return Node("conv", (x, filters), shape, x.dtype, {**attrs, "groups": int(c.attrs.groups)})

    x, pads = c.args[0], list(c.ints("padding"))
    for axis in reversed(range(2, len(c.shape))):  # A Pad before it becomes its own padding.
        inner, before, after = ops.without_zeros(x, axis)
        if max(before + pads[axis - 2], after + pads[axis + len(c.shape) - 4]) < weight.shape[axis]:
            x, pads[axis - 2] = inner, pads[axis - 2] + before
    return _windowed(c, x, tuple(pads), weight.shape[2:], make)


def _pool(reduce: str) -> Converter:
    def convert(c: Call) -> Node | None:
        def make(x: Node, shape: Shape, attrs: dict[str, Any]) -> Node:
            pooled = Node("pool", (x,), shape, x.dtype, {**attrs, "reduce": reduce})
            return pooled if reduce == "max" else elementwise("divide", pooled, _pool_sizes(c))

        if not c.attrs.layout.startswith("NC"):
            return None
        return _windowed(c, c.args[0], c.ints("padding"), c.ints("pool_size"), make)

    return convert


def _pool_sizes(c: Call) -> Node:
    """How many values each output of an average pooling is the mean of, with channels last."""
    counts, pads, rank = np.ones(()), c.ints("padding"), len(c.shape) - 2
    settings = zip(c.ints("pool_size"), c.ints("strides"), c.ints("dilation"), strict=True)
    for axis, (taps, stride, dilation) in enumerate(settings):
        low, high = 0, c.args[0].shape[2 + axis]
        if c.attrs.count_include_pad:
            low, high = -pads[axis], high + pads[axis + rank]
        starts = np.arange(c.shape[2 + axis]) * stride - pads[axis]
        positions = starts[:, None] + np.arange(taps) * dilation
        counts = np.multiply.outer(counts, ((positions >= low) & (positions < high)).sum(axis=1))
    return ops.const(counts.flat[0] if np.ptp(counts) == 0 else counts[..., None], "float32")


def _strided_slice(c: Call) -> Node | None:
    x, axes, starts, stops, *rest = c.args
    steps = rest[0] if rest else [1] * len(axes)
    for axis, *bounds in zip(axes, starts, stops, steps, strict=True):
        positions = range(x.shape[axis])[slice(*bounds)]
        if positions.step < 0:
            x = ops.gather(x, ops.const(positions, "int64"), axis)
        else:
            x = ops.sliced(x, axis % len(x.shape), positions)
    return x if x.shape == c.shape else None


def _split(c: Call) -> list[Node]:
    x, cuts = c.args[0], c.attrs.indices_or_sections
    axis = c.attrs.axis % len(x.shape)
    extent = x.shape[axis]
    if hasattr(cuts, "__len__"):
        bounds = [0, *(min(int(cut), extent) for cut in cuts), extent]
    else:
        bounds = [min(i * -(-extent // int(cuts)), extent) for i in range(int(cuts) + 1)]
    return [ops.sliced(x, axis, range(*pair)) for pair in itertools.pairwise(bounds)]


def _take(c: Call) -> Node | None:
    table, indices = c.args
    if (
        not isinstance(indices, Node)
        or c.attrs.axis is None
        or c.attrs.mode not in ("fast", "wrap")
    ):
        return None
    return ops.gather(table, indices, int(c.attrs.axis))


def _permute(c: Call) -> Node:
    rank = len(c.shape)
    order = range(rank)[::-1] if c.attrs.axes is None else [a % rank for a in c.ints("axes")]
    return ops.transpose(c.args[0], order)


def _filled(value: float) -> Converter:
    return lambda c: ops.broadcast(ops.const(value, c.dtype), c.shape)


_SAME_NAME = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "negative", "abs")
_FLOAT_FUNCTIONS = ("sqrt", "floor", "ceil", "log", "exp", "erf", "tanh", "sigmoid")

CONVERTERS: dict[str, Converter] = {
    **{
        op: _direct(op) for op in (*_SAME_NAME, "equal", "not_equal", "less", "less_equal", "where")
    },
    **{op: _float_only(_direct(op)) for op in _FLOAT_FUNCTIONS},
    **{op: _reduction(op) for op in ("sum", "max", "min", "mean")},
    **dict.fromkeys(
        ("reshape", "expand_dims", "squeeze", "flatten"), lambda c: ops.reshape(c.args[0], c.shape)
    ),
    **dict.fromkeys(("zeros", "zeros_like"), _filled(0)),
    **dict.fromkeys(("ones", "ones_like"), _filled(1)),
    **dict.fromkeys(("nn.conv1d", "nn.conv2d"), _float_only(_conv)),
    **dict.fromkeys(("nn.max_pool1d", "nn.max_pool2d"), _float_only(_pool("max"))),
    **dict.fromkeys(("nn.avg_pool1d", "nn.avg_pool2d"), _float_only(_pool("sum"))),
    "greater": _direct("less", swap=True),
    "greater_equal": _direct("less_equal", swap=True),
    "logical_and": _logical("minimum"),
    "logical_or": _logical("maximum"),
    "logical_xor": _logical("not_equal"),
    "logical_not": lambda c: elementwise("equal", c.args[0], 0) if c.dtype == "bool" else None,
    "isnan": lambda c: elementwise("not_equal", c.args[0], c.args[0]),
    "isfinite": _float_only(lambda c: elementwise("less", elementwise("abs", c.args[0]), math.inf)),
    "astype": lambda c: elementwise("cast", c.args[0], dtype=c.dtype),
    "power": _float_only(_power),
    "clip": _clip,
    "nn.relu": lambda c: elementwise("maximum", c.args[0], 0),
    "nn.leakyrelu": _float_only(lambda c: _leaky(c.args[0], c.attrs.alpha)),
    "nn.prelu": lambda c: _leaky(c.args[0], _along(c.args[1], c.attrs.axis, len(c.shape))),
    "nn.gelu": _float_only(_direct("gelu")),
    "nn.gelu_tanh": _float_only(_gelu_tanh),
    "nn.batch_norm": _float_only(_batch_norm),
    "nn.layer_norm": _float_only(_layer_norm),
    "nn.rms_norm": _float_only(_rms_norm),
    "nn.softmax": _float_only(lambda c: ops.reduce("softmax", c.args[0], [c.attrs.axis])),
    "nn.log_softmax": _float_only(_log_softmax),
    "nn.dropout": lambda c: [c.args[0], ops.broadcast(ops.const(True), c.shape)],
    "matmul": _float_only(_matmul),
    "permute_dims": _permute,
    "broadcast_to": lambda c: ops.broadcast(c.args[0], c.shape),
    "full": lambda c: ops.broadcast(elementwise("cast", c.args[1], dtype=c.dtype), c.shape),
    "arange": lambda c: ops.const(c.args[0] + c.args[2] * np.arange(c.shape[0]), c.dtype),
    "concat": lambda c: ops.concat(c.args[0], int(c.attrs.axis)),
    "split": _split,
    "strided_slice": _strided_slice,
    "take": _take,
}
