"""Divides a graph into the groups of nodes that each become one kernel."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

from crosstune.dtypes import BYTES
from crosstune.graph.nodes import Graph, Node, has_cache, has_weights, is_depthwise
from crosstune.kernel.steps import ELEMENTWISE, REDUCTIONS
from crosstune.kernel.types import Shape

# These keep a kernel's code small and its operands within what the runtime passes.
_MOST_EPILOGUE_NODES = 13
_MOST_ROW_NODES = 28

Domain = tuple[Shape, Shape]  # A shape to iterate over, and the axes of it that are reduced.


@dataclass(eq=False)
class Group:
    """Only `root`'s value is needed outside it."""

    root: Node
    anchor: Node | None = None
    members: set[Node] = field(default_factory=set)  # Those of its elementwise program.
    domain: Domain = ((), ())  # Of a group without an anchor.
    first: Group | None = None  # A product that feeds the anchor within the same kernel.


def fuse(graph: Graph, chains: bool) -> dict[Node, Group]:
    """The groups by their roots. Views, gathers, concats and generic operators are in none.

    With `chains`, a 1x1 layer may share a kernel with the depthwise one that it feeds.
    """
    taken: set[Node] = set()
    groups: dict[Node, Group] = {}
    # Deepest first, so that a residual sum joins the main branch and not the shortcut.
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
    for node in sorted(graph.nodes, key=lambda node: -depths[node]):
        if node.op in ("conv", "matmul", "pool", "attention", "dense") and not has_cache(node):
            group = grow_epilogue(graph, node, taken)
            groups[group.root] = group
            taken |= group.members
    for group in list(groups.values()) if chains else ():
        if group.root in groups and (first := _first_stage(graph, group, groups)):
            assert group.anchor
            group.first = groups.pop(first.root)
            taken.add(group.anchor.args[0])
    return groups | _row_groups(graph, taken)


def grow_epilogue(graph: Graph, anchor: Node, taken: set[Node]) -> Group:
    """The longest run of elementwise nodes after an anchor that has a single way out."""
    best = Group(anchor, anchor)
    members: set[Node] = set()
    waiting: list[int] = []
    node = anchor
    while node not in graph.outputs and len(members) < _MOST_EPILOGUE_NODES:
        for user in graph.users[node]:
            if graph.position[user] not in waiting:
                heapq.heappush(waiting, graph.position[user])
        node = graph.nodes[heapq.heappop(waiting)]
        if node.op not in ELEMENTWISE or node.shape != anchor.shape or node in taken:
            break
        members.add(node)
        if not waiting and (node in graph.outputs or not _dequantizes(node)):
            best = Group(node, anchor, set(members))
    return best


def _dequantizes(node: Node) -> bool:
    """That is left to each kernel that reads it, so that only the bytes are stored."""
    if node.op not in ("multiply_add", "dequantize_linear"):
        return False
    return node.args[0].dtype in BYTES and all(x.op == "const" for x in node.args[1:])


def _first_stage(graph: Graph, group: Group, groups: dict[Node, Group]) -> Group | None:
    """The 1x1 layer before a depthwise one."""
    anchor = group.anchor
    assert anchor
    source, first = anchor.args[0], groups.get(anchor.args[0])
    if not is_depthwise(anchor):
        return None
    if not (first and first.anchor and first.anchor.op == "matmul" and has_weights(first.anchor)):
        return None
    # The fused sketch addresses the first layer's other operands by channel or by pixel.
    others = {arg for node in first.members for arg in node.args} - first.members
    is_small = all(x is first.anchor or x.shape[3] in (1, x.size) for x in others)
    return first if is_small and graph.only_user(source) else None


def _row_groups(graph: Graph, taken: set[Node]) -> dict[Node, Group]:
    """Each remaining elementwise node or reduction joins its users' group if they share one."""
    domains: dict[Node, Domain] = {}  # Of reductions, and of what is computed from their results.
    for node in graph.nodes:
        if node.op in REDUCTIONS or node.op == "softmax":
            domains[node] = node.args[0].shape, node.attrs["axes"]
        elif node.op in ELEMENTWISE:
            for arg in node.args:
                if arg in domains and arg.shape == node.shape != domains[arg][0]:
                    domains[node] = domains[arg]

    groups: dict[Node, Group] = {}
    group_of: dict[Node, Group] = {}
    for node in reversed(graph.nodes):
        if node in taken or not (node in domains or node.op in ELEMENTWISE):
            continue
        homes = {group_of.get(user) for user in graph.users[node]}
        shared = [home for home in homes if home and _joins(node, home, None)]
        if _dequantizes(node) and len(shared) == len(homes) > 1 and node not in graph.outputs:
            for home in shared:
                home.members.add(node)
            continue
        group = homes.pop() if len(homes) == 1 and node not in graph.outputs else None
        if group is None or not _joins(node, group, domains.get(node)):
            group = groups[node] = Group(node, domain=(node.shape, ()))
        if node.op not in ELEMENTWISE:
            group.domain = domains[node]
        group.members.add(node)
        group_of[node] = group
    return groups


def _joins(node: Node, group: Group, domain: Domain | None) -> bool:
    shape, axes = group.domain
    if len(group.members) >= _MOST_ROW_NODES:
        return False
    if node.op in ELEMENTWISE and node.shape == shape:
        return True
    if domain is None:
        return False
    return domain == group.domain if axes else shape in (domain[0], node.shape)
