"""Random tangles of operators are right on every kind of input, whatever is folded or fused.

Set GRAPH_EXAMPLES to try more of them.
"""

import itertools
import os
import random

import numpy as np
import onnx
import pytest

from crosstune.check import comparison, float64, inputs
from crosstune.check.reference import Reference
from crosstune.frontend.zoo.builder import GraphBuilder
from tests.compiling import Built

KINDS = (
    *("unary", "unary", "binary", "binary", "binary", "constant", "transpose", "reshape", "slice"),
    *("concat", "reduce", "softmax", "linear", "product", "conv", "conv", "pool", "pad", "expand"),
    *("norm", "norm"),
)


def grow(net, rng, tensors):
    """One more tensor, as its name and its shape, or None if the drawn operator does not fit."""
    x, shape = rng.choice(tensors[-3:] if rng.random() < 0.8 else tensors)
    rank, axis = len(shape), rng.randrange(len(shape))
    kind = rng.choice(KINDS)

    def resized(extent):
        return (*shape[:axis], extent, *shape[axis + 1 :])

    def weight(*extents):
        return net.weight(net.random(extents, 0.3))

    if kind == "unary":
        return net.node(
            rng.choice(
                ["Relu", "Sigmoid", "Tanh", "Neg", "Abs", "HardSwish", "Sin", "Elu", "Atan"]
            ),
            x,
        ), shape
    if kind == "binary":
        fitting = [
            name
            for name, other in tensors
            if len(other) == rank and all(n in (1, m) for n, m in zip(other, shape, strict=True))
        ]
        pair = rng.sample([x, rng.choice(fitting)], 2)
        return net.node(rng.choice(["Add", "Mul", "Sub", "Max"]), *pair), shape
    if kind == "constant":
        extents = [n if a == axis or rng.random() < 0.1 else 1 for a, n in enumerate(shape)]
        value = net.weight(net.random(rng.choice([extents, [1]]), 0.05, 0.7))
        return net.node(rng.choice(["Add", "Mul", "Div"]), x, value), shape
    if kind == "transpose":
        order = rng.sample(range(rank), rank)
        return net.node("Transpose", x, perm=order), tuple(shape[a] for a in order)
    if kind == "reshape":
        merged = (*shape[:axis], int(np.prod(shape[axis : axis + 2])), *shape[axis + 2 :])
        part = rng.choice([d for d in (1, 2, 3) if shape[axis] % d == 0])
        split = (*shape[:axis], part, shape[axis] // part, *shape[axis + 1 :])
        new = split if rank < 4 and rng.random() < 0.7 else merged
        return net.reshape(x, new), new
    if kind == "slice":
        start, step = rng.randrange(shape[axis]), rng.choice((1, 1, 2, -1))
        stop = shape[axis] if step > 0 else -shape[axis] - 1
        bounds = (net.integers([value]) for value in (start, stop, axis, step))
        return net.node("Slice", x, *bounds), resized(len(range(shape[axis])[start:stop:step]))
    if kind == "concat":
        parts = [x, rng.choice([name for name, other in tensors if other == shape])]
        return net.node("Concat", *parts, axis=axis), resized(2 * shape[axis])
    if kind == "reduce":
        axes = {axis, rng.randrange(rank)}
        node = net.node(rng.choice(["ReduceMean", "ReduceMax"]), x, axes=sorted(axes))
        return node, tuple(1 if a in axes else n for a, n in enumerate(shape))
    if kind == "softmax":
        return net.node("Softmax", x, axis=rng.choice((axis, -1))), shape
    if kind == "norm" and rank > 2 and rng.random() < 0.5:
        return net.node("InstanceNormalization", x, weight(shape[1]), weight(shape[1])), shape
    if kind == "norm":
        return net.node("LayerNormalization", x, weight(shape[-1]), axis=axis), shape
    if kind == "linear":
        width = rng.choice((shape[-1], 5, 18))
        return net.node("MatMul", x, weight(shape[-1], width)), (*shape[:-1], width)
    if kind == "product" and rank > 1:
        turned = net.node("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
        scores = net.node("Softmax", net.node("MatMul", x, turned))
        return net.node("MatMul", scores, x), shape
    if kind == "conv" and rank == 4:
        taps, stride, groups = (
            rng.choice((1, 1, 3)),
            rng.choice((1, 1, 2)),
            rng.choice((1, shape[1])),
        )
        filters = shape[1] if groups > 1 else rng.choice((shape[1], 9))
        args = x, weight(filters, shape[1] // groups, taps, taps), weight(filters)
        node = net.node("Conv", *args, group=groups, strides=[stride] * 2, pads=[taps // 2] * 4)
        return node, (shape[0], filters, *(-(-n // stride) for n in shape[2:]))
    if kind == "pool" and rank == 4:
        op = rng.choice(["MaxPool", "AveragePool"])
        return net.node(op, x, kernel_shape=[3, 3], pads=[1] * 4), shape
    if kind == "pad":
        pads = [int(a % rank == axis) for a in range(2 * rank)]
        return net.node("Pad", x, net.integers(pads)), resized(shape[axis] + 2)
    if kind == "expand" and shape[axis] == 1:
        return net.node("Expand", x, net.integers(resized(3))), resized(3)
    return None


def random_model(seed):
    rng, net = random.Random(seed), GraphBuilder("random", seed)
    shape = (rng.choice((1, 2)), rng.choice((3, 8, 18)), rng.choice((1, 6, 7)), rng.choice((4, 17)))
    tensors = [(net.input("x", shape), shape)]
    while len(tensors) < 14:
        if tensor := grow(net, rng, tensors):
            tensors.append(tensor)
    # Copies, since `finish` renames what it makes an output.
    ends = [tensors[-1], *rng.sample(tensors, 2)]
    outputs = {f"y{i}": (net.node("Identity", x), shape) for i, (x, shape) in enumerate(ends)}
    model = net.finish(outputs)
    onnx.checker.check_model(model, full_check=True)
    return model


def assert_right(built, seed):
    """float64 is the judge. Where float32 falls short, ONNX Runtime's error is the measure."""
    peer = Reference(built.source, 1)
    for kind, feed in itertools.islice(
        inputs.generated_inputs(built.source, seed), len(inputs.KINDS)
    ):
        results = (
            built.model.run(None, feed),
            peer(feed).outputs,
            float64.evaluate(built.source, feed),
        )
        for ours, theirs, truth in zip(*results, strict=True):
            error = comparison.distance(theirs, truth)
            margin = 8 * error.max(initial=0, where=np.isfinite(error))
            assert comparison.difference(kind, ours, truth, "float64", margin) is None


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPH_EXAMPLES", 50))))
def test_a_random_graph_is_right(seed, tmp_path):
    assert_right(Built(random_model(seed), tmp_path, seed), seed)
