"""Finds the length at which a model starts to treat the tokens that it has read in another way.

A cache is right only if a token's keys do not depend on how many tokens follow it. LongRoPE breaks
that: once a sequence passes a length, all its tokens get other angles. Such a switch lies in what
the graph computes from places and sizes alone, so that part is evaluated over the whole context.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from crosstune.arrays import Array
from crosstune.graph.decoder.evaluation import Evaluation, depending_on_tokens
from crosstune.graph.decoder.step import MOST_TOKENS, NotCausal, Step, Switches
from crosstune.graph.nodes import Graph, Node
from crosstune.sizes import is_variable


def require_no_switch(graph: Graph, step: Step) -> None:
    """Raises Switches. The graph has its caches, so the masks are no part of it."""
    by_tokens = depending_on_tokens(graph)
    read = {arg for node in by_tokens for arg in node.args} - by_tokens
    _require_steady([x for node in read for x in _evaluable_parts(node, step)], step)


def steady_condition(condition: Node, step: Step) -> bool | None:
    """Returns the value that an If's condition has over the whole context, or raises Switches.

    It is None if the condition depends on more than places and sizes.
    """
    try:
        value = bool(Evaluation(1, 0)[condition].item())
    except NotCausal:
        return None
    _require_steady([condition], step)
    return value


def _evaluable_parts(node: Node, step: Step) -> Iterator[Node]:
    """Yields the node, or else its parts, where those have one value for each token or for all."""
    if node.op == "const" or [n for n in node.shape if is_variable(n)] not in ([], [step.tokens]):
        return
    try:
        Evaluation(1, 0)[node]
        yield node
    except NotCausal:
        for arg in node.args:
            yield from _evaluable_parts(arg, step)


def _require_steady(nodes: Sequence[Node], step: Step) -> None:
    """Whole steps that overlap by one token cover the context."""

    def value(node: Node, point: Evaluation, token: int) -> Array:
        has_tokens = step.tokens in node.shape
        return point[node].take(token, node.shape.index(step.tokens)) if has_tokens else point[node]

    def differs(start: int, stop: int) -> bool:
        """Whether a step's first or last token gets other values in a step of its own."""
        whole = Evaluation(stop - start, start)
        ends = (0, Evaluation(1, start)), (-1, Evaluation(1, stop - 1))
        return not all(
            np.allclose(value(node, whole, token), value(node, alone, 0), 1e-5, 1e-6)
            for node in nodes
            for token, alone in ends
        )

    for start in range(0, step.context - 1, MOST_TOKENS - 1):
        stops = range(start + 1, min(start + MOST_TOKENS, step.context) + 1)
        if differs(start, stops[-1]):
            first = bisect.bisect_left(stops, True, key=lambda stop: differs(start, stop))
            raise Switches(stops[first] - 1)
