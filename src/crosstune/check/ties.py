"""How far the reference's own outputs move when its floats move within their tolerance.

Two right programs round differently. Where a value lies at a tie, or at the edge of a domain, that
changes an ArgMax, a cast or a logarithm altogether, and all that follows from it. So the reference
runs again with noise added before each such node. Its inputs, and the results of the functions that
every runtime approximates, move by a few last places, which a cancellation may magnify.
An element that this moves may differ by about as much. No other element gains anything.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from crosstune.arrays import Array
from crosstune.check import comparison
from crosstune.check.reference import Feed, open_part, part_of
from crosstune.check.uses import MOVES_FIRST
from crosstune.frontend.source import Source
from crosstune.frontend.walks import VALUES_READ

_FIRST = """Acos Acosh ArgMax ArgMin Asin Atanh Ceil Floor Hardmax Log Pow Reciprocal Round Shrink
    Sign Sqrt Tan ThresholdedRelu TopK"""
_BOTH = "Equal Greater GreaterOrEqual Less LessOrEqual Mod"
_ABRUPT_SLOTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_FIRST.split(), (0,)),
    **dict.fromkeys(_BOTH.split(), (0, 1)),
    **dict.fromkeys(("Div", "GridSample", "MaxRoiPool", "RoiAlign"), (1,)),
}
_DISCRETE = frozenset({"ArgMax", "ArgMin", "Cast", "CastLike", "Hardmax", "MaxPool", "TopK"})
_DISCRETE |= {"Ceil", "Floor", "Round", "Shrink", "Sign", "ThresholdedRelu", *_BOTH.split()}
_EXACT = MOVES_FIRST | {"Abs", "Clip", "Concat", "Max", "MaxPool", "Min", "Neg", "Relu", "Where"}
_APPROXIMATE = """Acos Acosh Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp Log Mish Pow Selu
    Sigmoid Sin Sinh Softmax Softplus Tan Tanh"""
# Each is within 1e-6 of the true value, as a share of that or of this least size.
_LEAST_SIZES = dict.fromkeys(_APPROXIMATE.split(), 0) | {"Gelu": 3, "BiasGelu": 3, "FastGelu": 3}
_INPUT_NOISE, _FUNCTION_NOISE = 5e-7, 1e-6
_EDGE_NOISE = 0.05  # Of the tolerance. Most values lie far from an edge, and must gain little.
_PAIRS = 12
_REACH = 2  # Times the furthest that an element has moved, since a few runs see only some of it.


def margins(source: Source, inputs: Feed, by: str) -> Iterator[list[Array]]:
    """For each output, how far each element may differ. Each answer is wider than the last."""
    model, rng = part_of(source), np.random.default_rng(0)
    uses, functions = _doubtful_values(model.graph, inputs)
    names = [*source.output_names, *(node.input[slot] for node, slot in uses)]
    shown = replace(
        source, output_names=tuple(dict.fromkeys(names + [x.output[0] for x in functions]))
    )
    values = dict(
        zip(shown.output_names, open_part(source, part_of(shown), by)(inputs), strict=True)
    )
    centres = [values[name] for name in source.output_names]
    sizes: dict[str, Array] = {}
    for node, slot in uses:
        if (value := values[name := node.input[slot]]).dtype == np.float32:
            node.input[slot] = f"{name}.moved.{len(sizes)}"
            share = 1 if node.op_type in _DISCRETE else _EDGE_NOISE
            sizes[_add_noise(model.graph, node, 0, name, node.input[slot])] = (
                share * comparison.tolerance(value)
            )
    for node in functions:
        if (value := values[name := node.output[0]]).dtype == np.float32:
            node.output[0] = f"{name}.unmoved"
            size = np.maximum(comparison.finite_sizes(value), _LEAST_SIZES[node.op_type])
            sizes[_add_noise(model.graph, node, 1, node.output[0], name)] = _FUNCTION_NOISE * size
    del values
    run, furthest = open_part(source, model, by), [np.zeros(()) for _ in centres]
    for name, x in inputs.items():
        if x.dtype == np.float32 and not _is_fixed(source, name):
            sizes[name] = _INPUT_NOISE * comparison.finite_sizes(x)
    for pair in range(_PAIRS):
        # Once, all move alike, for a result that changes only if several of its values do.
        draws = (
            2 * rng.random(x.shape, np.float32) - 1 if pair != 1 else 1 for x in sizes.values()
        )
        noise = {name: size * draw for (name, size), draw in zip(sizes.items(), draws, strict=True)}
        for sign in (1, -1):  # One of the two crosses a threshold that lies near.
            moved = {
                n: np.asarray(inputs.get(n, 0) + sign * x, np.float32) for n, x in noise.items()
            }
            gaps = map(comparison.distance, run({**inputs, **moved}), centres)
            furthest = list(map(np.maximum, furthest, gaps))
        yield [_REACH * gap for gap in furthest]


def _is_fixed(source: Source, name: str) -> bool:
    return any(spec.name == name and spec.fixed is not None for spec in source.inputs)


def _doubtful_values(
    graph: onnx.GraphProto, inputs: Feed
) -> tuple[list[tuple[onnx.NodeProto, int]], list[onnx.NodeProto]]:
    """The nodes that may jump, each with an input that has been rounded; and the functions."""
    uses, functions, varying = [], [], set(inputs)
    rounded: set[str] = set()
    for node in graph.node:
        uses += [(node, slot) for slot in _abrupt_slots(node) if node.input[slot] in rounded]
        if varying.intersection(node.input[: VALUES_READ.get(node.op_type)]):
            varying.update(node.output)
            functions += [node] if node.op_type in _LEAST_SIZES else []
            if node.op_type not in _EXACT or rounded.intersection(node.input):
                rounded.update(node.output)
    return uses, functions


def _abrupt_slots(node: onnx.NodeProto) -> Sequence[int]:
    if node.op_type == "Cast":
        return [] if helper.get_node_attr_value(node, "to") == TensorProto.FLOAT else [0]
    if node.op_type == "CastLike" or (node.op_type == "MaxPool" and any(node.output[1:])):
        return [0]
    return _ABRUPT_SLOTS.get(node.op_type, ())


def _add_noise(graph: onnx.GraphProto, node: onnx.NodeProto, step: int, old: str, new: str) -> str:
    """Makes `new` of `old` and a new input, whose name it returns, at `step` from the node."""
    name = f"crosstune.noise.{len(graph.input)}"
    graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    place = next(n for n, other in enumerate(graph.node) if other is node)
    graph.node.insert(place + step, helper.make_node("Add", [old, name], [new]))
    return name
