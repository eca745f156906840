"""Finds the values whose last place matters, which no rewrite may therefore round anew.

Those are the ones behind a discrete result, such as a comparison's, and the ones behind the edge
of a domain: sqrt(0.2 - 51 / 255) is 0, and NaN if the quotient is one place higher.
"""

from __future__ import annotations

import numpy as np

from crosstune.graph.nodes import VIEWS, Graph, Node
from crosstune.sizes import smallest

_DISCRETE = frozenset(
    {"floor", "ceil", "round", "cast", "reinterpret", "remainder", "generic"}
    | {"equal", "not_equal", "less", "less_equal"}
)
_SUMS = frozenset({"conv", "matmul", "softmax"})  # No two runtimes round these alike.
_KEEP_THE_SIGN = VIEWS | {"sum", "max", "min", "sqrt", "minimum", "multiply", "divide", "concat"}

# What is known of a value, from the least to the most.
_ANY, _NOT_NEGATIVE, _POSITIVE = range(3)


def exact_nodes(graph: Graph, through_products: bool) -> set[Node]:
    """Without `through_products`, it looks back through no trained layer and no softmax."""
    signs: dict[Node, int] = {}
    for node in graph.nodes:
        signs[node] = _sign(node, [signs[arg] for arg in node.args])
    # A quantised model's roundings may flip, and so may those of a range that it works out.
    is_quantized = any(node.op == "quantize" for node in graph.nodes)
    flipping = ("quantize", "max", "min") if is_quantized else ()
    exact: set[Node] = set()
    for node in reversed(graph.nodes):
        passes_on = node in exact and (through_products or not _hides_last_places(node))
        passes_on &= node.op not in flipping
        if passes_on or (node.op in _DISCRETE and not _only_bends(graph, node)):
            exact.update(node.args)
        elif node.op == "divide" and signs[node.args[1]] < _POSITIVE:
            exact.add(node.args[1])
        elif node.op in ("sqrt", "log", "log1p", "power") and signs[node.args[0]] == _ANY:
            exact.add(node.args[0])
    return exact


def _hides_last_places(node: Node) -> bool:
    """Filters that only count or blur, such as a box's or Sobel's, keep zeros and whole numbers."""
    if node.op not in _SUMS or node.args[-1].op != "const" or node.args[0].dtype != "float32":
        return node.op in _SUMS
    weights = node.args[-1].attrs["value"]
    return bool((weights < 0).any() and (weights * 256 % 1).any())


def _sign(node: Node, args: list[int]) -> int:
    if node.op == "const":
        if node.size > 1 << 12 or not node.size:  # Weights are not worth reading.
            return _ANY
        least = np.min(node.attrs["value"])
        return _POSITIVE if least > 0 else _NOT_NEGATIVE if least == 0 else _ANY
    if node.op == "size":
        return _POSITIVE if smallest(node.attrs["value"]) > 0 else _ANY
    if node.op in ("exp", "sigmoid", "softmax"):
        return _POSITIVE
    if node.op == "abs" or (node.op == "multiply" and node.args[0] is node.args[1]):
        return max(_NOT_NEGATIVE, args[0])
    if node.op == "maximum" or (node.op == "add" and min(args) > _ANY):
        return max(args)
    return min(args) if node.op in _KEEP_THE_SIGN else _ANY


def _only_bends(graph: Graph, test: Node) -> bool:
    """Whether it is the x < 0 of a leaky or exponential unit, whose two sides meet at 0."""
    choice = graph.only_user(test)
    if test.op != "less" or test.args[1].scalar != 0 or not choice or choice.op != "where":
        return False
    x, below = test.args[0], choice.args[1]
    factors = below.args if below.op == "multiply" else ()
    return choice.args[2] is x and any(f is x or (f.op, f.args) == ("expm1", (x,)) for f in factors)
