"""Walks over an ONNX graph. What a branch or a loop's body reads from outside, its node reads."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import onnx

# How many of their leading inputs are read for more than a shape or a type.
VALUES_READ = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their branches and loop bodies."""
    for node in nodes:
        yield node
        for inner in subgraphs(node):
            yield from nested_nodes(inner.node)


def reads(node: onnx.NodeProto, for_values: bool = False) -> list[str]:
    """The names that it needs, or only those whose values it needs."""
    names = list(node.input[: VALUES_READ.get(node.op_type)] if for_values else node.input)
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        needed = [name for inner in graph.node for name in reads(inner, for_values)]
        names += [name for name in (*needed, *(x.name for x in graph.output)) if name not in own]
    return list(filter(None, names))


def nodes_behind(
    graph: onnx.GraphProto, outputs: Sequence[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that these values need, in order, and the names of all that they read."""
    nodes, needed = [], set(outputs)
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            nodes.append(node)
            needed.update(reads(node))
    return nodes[::-1], needed


def following(nodes: Iterable[onnx.NodeProto], names: Iterable[str]) -> set[str]:
    """Those names, and all whose values depend on their values."""
    found = set(names)
    for node in nodes:
        if found.intersection(reads(node, for_values=True)):
            found.update(filter(None, node.output))
    return found


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Moves each node after those that it reads, and no further. A cycle is left at the end."""
    for node in graph.node:
        for inner in subgraphs(node):
            sort_nodes(inner)
    maker = {name: number for number, node in enumerate(graph.node) for name in node.output}
    waits = [{maker[name] for name in reads(node) if name in maker} for node in graph.node]
    if all(max(own, default=-1) < number for number, own in enumerate(waits)):
        return
    readers, order = defaultdict(list), []
    for number, own in enumerate(waits):
        for earlier in own:
            readers[earlier].append(number)
    ready = [number for number, own in enumerate(waits) if not own]
    while ready:
        order.append(done := heapq.heappop(ready))
        for number in readers[done]:
            waits[number].remove(done)
            if not waits[number]:
                heapq.heappush(ready, number)
    nodes = [graph.node[n] for n in (*order, *(n for n, own in enumerate(waits) if own))]
    del graph.node[:]
    graph.node.extend(nodes)
