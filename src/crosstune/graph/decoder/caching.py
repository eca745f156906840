"""Puts each attention over joined past and new keys onto a cache that it appends to.

Exporters write masks, rotations and shared heads in many ways. So a likely form is found by its
outline, and is then proved on numbers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from crosstune.arithmetic import ceil_div
from crosstune.graph import ops
from crosstune.graph.decoder.evaluation import Evaluation, depending_on_tokens
from crosstune.graph.decoder.step import FIRST_CACHE, NotCausal, Step, TooLong
from crosstune.graph.nodes import VIEWS, Graph, Node
from crosstune.kernel import steps
from crosstune.kernel.decoding import PAGE, rotated
from crosstune.kernel.types import Shape
from crosstune.sizes import largest, span

_HIDDEN = -5e3  # Some masks add only -1e4.
_NEAR = 3  # A past that any window reaches.
_SCORES = -30.0, 0.5, 200.0  # The last shows a cap.


class Cache(NamedTuple):
    keys: int  # Which of the model's past tensors it stands for.
    values: int
    heads: int
    depth: int
    shape: Shape


def with_caches(graph: Graph, step: Step) -> tuple[Graph, list[Cache]]:
    """The graph's outputs are the logits, and then each past input with the new tokens joined on.

    Past input n has the number FIRST_CACHE + n. The result has only the logits.
    """
    graph = graph.rewrite(_in_the_layout_of_the_past)
    caches, by_tokens = list[Cache](), depending_on_tokens(graph)
    few = min(step.context // 2, _NEAR)
    points = [Evaluation(few, 0), Evaluation(few, few), Evaluation(few, step.context - few)]
    points += [Evaluation(1, step.context - 1)]

    def rule(node: Node, new: Mapping[Node, Node]) -> Node | None:
        if node.op in VIEWS:
            return ops.viewed_as(node, new[node.args[0]])
        if node.op != "attention" or _base(node.args[1]).op != "concat":
            return None
        (keys, k), (values, v) = (_appended(x, graph, step) for x in node.args[1:3])
        _, heads, _, depth = k.shape
        if k.shape != v.shape:
            raise NotCausal("its keys and its values differ in shape")
        scale, angles = _scale(node, points), list[Node]()
        parts: Sequence[Node | _Unturned] = node.args[0], k
        if turned := _rotation((node.args[0], k), by_tokens, step):
            parts, angles = turned
        q = ops.reshape(_carried(parts[0], new), (heads, node.size // k.size, step.tokens, depth))
        args = [ops.transpose(q, (2, 0, 1, 3))]
        for x in (_carried(parts[1], new), new[v]):
            args.append(ops.transpose(ops.reshape(x, k.shape[1:]), (1, 0, 2)))
        pages = ceil_div(step.past + step.tokens, PAGE)
        shape = largest(pages), heads, 2, PAGE * depth
        attrs = {"number": FIRST_CACHE + len(caches), "stored": "float32", "is_cache": True}
        args.append(ops.sliced(Node("input", (), shape, "float32", attrs), 0, span(0, pages)))
        args += [ops.reshape(new[x], (step.tokens, depth)) for x in angles]
        caches.append(Cache(keys, values, heads, depth, shape))
        settings = {"past": step.past, "scale": scale}
        result = Node("attention", tuple(args), args[0].shape, "float32", settings)
        return ops.reshape(ops.transpose(result, (1, 2, 0, 3)), node.shape)

    result = Graph(graph.rewrite(rule).outputs[:1])
    numbers = (
        x.attrs["number"] for x in result.nodes if x.op == "input" and "is_cache" not in x.attrs
    )
    used = sorted(number for cache in caches for number in cache[:2])
    if max(numbers, default=0) >= FIRST_CACHE or used != list(range(len(graph.outputs) - 1)):
        raise NotCausal("its past does not go into plain attention, once for each layer")
    return result, caches


def _in_the_layout_of_the_past(node: Node, new: Mapping[Node, Node]) -> Node | None:
    """A concat has that of its largest part, which the past of a short context is not."""
    if node.op in VIEWS:
        return ops.viewed_as(node, new[node.args[0]])
    first = node.args[0] if node.op == "concat" else node
    if first is node or first.op != "transpose" or first.args[0].op != "input":
        return None
    order = first.attrs["order"]
    parts = tuple(ops.transpose(new[x], ops.inverse(order)) for x in node.args)
    shape = tuple(node.shape[axis] for axis in ops.inverse(order))
    joined = Node("concat", parts, shape, node.dtype, {"axis": order[node.attrs["axis"]]})
    return ops.transpose(joined, order)


def _base(x: Node) -> Node:
    """Under any views that keep all of its elements."""
    return _base(x.args[0]) if x.op in VIEWS and x.op != "slice" else x


def _appended(x: Node, graph: Graph, step: Step) -> tuple[int, Node]:
    """For an attention's keys or values: the number of their past, and what is joined to that."""
    joined = _base(x)
    if joined.op == "concat" and len(joined.args) == 2 and joined.args[0].op == "input":
        (past, added), point = joined.args, Evaluation(min(step.context, 2), 3)
        number = past.attrs["number"] - FIRST_CACHE
        if number >= 0 and joined.attrs["axis"] == 2 and graph.outputs[1 + number] is joined:
            point.make_up(joined, np.random.default_rng(0))
            _, heads, length, depth = point.shape(joined)
            is_whole = point.shape(x)[-2:] == (length, depth) and added.shape[2] == step.tokens
            expected = point[joined].reshape(heads, 1, length, depth)
            if is_whole and (point[x].reshape(heads, -1, length, depth) == expected).all():
                return number, added
    raise NotCausal("its attention does not read just its past and its new keys and values")


def _scale(attention: Node, points: Sequence[Evaluation]) -> float:
    """Its scores have to be scaled, and hidden for the later keys, and no more."""
    scale = None
    for point in points:
        operands = [np.empty(0)] * 3 + [point[x] for x in attention.args[3:]]
        seen = np.tri(point.tokens, point.past + point.tokens, point.past, bool)
        for score in _SCORES:
            anchor = np.full(seen.shape, score, np.float32)
            found = steps.evaluate(attention.attrs["prologue"], operands, anchor)
            scale = scale or float(found.flat[-1]) / score
            if not np.where(seen, np.isclose(found, scale * score, 1e-5), found < _HIDDEN).all():
                raise (TooLong if point.past > _NEAR else NotCausal)(
                    "its attention has a window, a cap or a bias"
                )
    assert scale is not None
    return scale


class _Unturned(NamedTuple):
    """A tensor as it would be without its rotation: `source` under the views that `whole` has."""

    whole: Node
    source: Node


def _carried(x: Node | _Unturned, new: Mapping[Node, Node]) -> Node:
    return new[x] if isinstance(x, Node) else _with_base(x.whole, new[x.source])


def _with_base(x: Node, base: Node) -> Node:
    return base if x is _base(x) else ops.viewed_as(x, _with_base(x.args[0], base))


def _rotation(
    parts: Sequence[Node], by_tokens: set[Node], step: Step
) -> tuple[list[_Unturned], list[Node]] | None:
    """If the kernel can turn the queries and the keys: those unturned, and the angles."""
    found = [next(_rotations(x, by_tokens, step), None) for x in parts]
    if found[0] and found[1] and found[0][1] == found[1][1]:
        return [found[0][0], found[1][0]], found[0][1]
    return None


def _rotations(x: Node, by_tokens: set[Node], step: Step) -> Iterator[tuple[_Unturned, list[Node]]]:
    total, depth = _base(x), x.shape[-1]
    if total.op != "add" or any(term.op != "multiply" for term in total.args) or depth % 2:
        return
    terms = [sorted(term.args, key=lambda arg: arg not in by_tokens) for term in total.args]
    for (source, cos), (swapped, sin) in (terms, terms[::-1]):
        angles, point = [_base(cos), _base(sin)], Evaluation(min(step.context, 3), 0)
        if source.shape != total.shape or _base(swapped).op != "concat":
            continue
        if any(own in by_tokens or own.size != step.tokens * depth for own in angles):
            continue
        rng = np.random.default_rng(0)
        for own in (_origin(source), *angles):
            point.make_up(own, rng)
        try:
            after, before = point[x], point[_with_base(x, source)]
        except NotCausal:
            continue
        factors = (point[own].reshape(-1, depth) for own in angles)
        if np.allclose(after, rotated(before, *factors), atol=1e-5):
            yield _Unturned(x, source), angles


def _origin(x: Node) -> Node:
    return _origin(x.args[0]) if x.op in VIEWS else x
