"""Works out a few nodes in NumPy, to prove what a mask or a rotation does however it is written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from crosstune.arrays import Array
from crosstune.graph.decoder.step import POSITIONS, NotCausal
from crosstune.graph.nodes import Graph, Node
from crosstune.kernel import steps
from crosstune.sizes import value_at


def depending_on_tokens(graph: Graph) -> set[Node]:
    """Returns the nodes that depend on more than the tokens' places."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_data = node.op == "input" and node.attrs["number"] != POSITIONS
        if is_data or not found.isdisjoint(node.args):
            found.add(node)
    return found


class Evaluation:
    """Of a step with that many tokens after `past` others."""

    def __init__(self, tokens: int, past: int) -> None:
        self.tokens, self.past, self._values = tokens, past, dict[Node, Array]()

    def fixed(self, size: int) -> int:
        return int(value_at(size, (self.tokens - 1, self.past, 0)))

    def shape(self, node: Node) -> tuple[int, ...]:
        return tuple(map(self.fixed, node.shape))

    def make_up(self, node: Node, rng: np.random.Generator) -> None:
        self._values.setdefault(node, rng.standard_normal(self.shape(node), np.float32))

    def __getitem__(self, node: Node) -> Array:
        if node not in self._values:
            self._values[node] = np.asarray(self._computed(node))
        return self._values[node]

    def _computed(self, node: Node) -> Array:
        op, attrs, shape = node.op, node.attrs, self.shape(node)
        if op == "input" and attrs["number"] == POSITIONS:
            return np.arange(self.past, self.past + self.tokens).reshape(shape)
        if op == "const":
            return np.asarray(attrs["value"])
        if op == "size":
            return np.full(shape, self.fixed(attrs["value"]), node.dtype)
        if op not in (*steps.ELEMENTWISE, *steps.REDUCTIONS, *_MOVES, "slice"):
            raise NotCausal("its attention's mask depends on more than the tokens' places")
        args = [self[arg] for arg in node.args]
        if op in steps.ELEMENTWISE:
            return steps.apply(op, args, node.dtype)
        if op in steps.REDUCTIONS:
            return np.asarray(steps.REDUCTIONS[op](args[0], attrs["axes"], keepdims=True))
        if op == "slice":
            own = attrs["positions"]
            places = np.arange(self.fixed(own.start), self.fixed(own.stop), own.step)
            return args[0].take(places, attrs["axis"])
        return np.asarray(_MOVES[op](args, attrs, shape))


_MOVES: dict[str, Callable[..., Any]] = {
    "reshape": lambda args, attrs, shape: args[0].reshape(shape),
    "broadcast": lambda args, attrs, shape: np.broadcast_to(args[0], shape),
    "transpose": lambda args, attrs, shape: args[0].transpose(attrs["order"]),
    "concat": lambda args, attrs, shape: np.concatenate(args, attrs["axis"]),
    "gather": lambda args, attrs, shape: args[0].take(args[1], 1),
    "matmul": lambda args, attrs, shape: args[0] @ args[1],
}
