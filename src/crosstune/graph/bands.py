"""Runs consecutive layers band by band, so that the large maps between them stay in cache.

    for band of the last layer's rows:
        for layer: compute the rows that the next one needs and does not have yet

No row is computed twice: those that two bands share are copied from one to the next. A band's
layers are ordinary nodes of a smaller height, so all bands but those at the ends share kernels.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from crosstune.arithmetic import ceil_div, round_up
from crosstune.graph import ops
from crosstune.graph.band_rules import band_of, read_by_rows, row_axis, row_count, whole_rows
from crosstune.graph.fusion import fuse
from crosstune.graph.nodes import VIEWS, Graph, Node
from crosstune.sizes import is_fixed

_LAYERS = "conv", "matmul", "pool", "gather"
_FEWEST_BANDS, _MOST_BANDS = 4, 256
_MOST_NODES = 64  # Of one chain.
_PATCH = 4  # Rows of Winograd's largest.


@dataclass
class _Chain:
    """Only the first member's value is needed outside it."""

    members: list[Node] = field(default_factory=list)

    def takes(self, node: Node) -> bool:
        """A band of a much smaller map would be too thin for a convolution."""
        others = (x for x in self.members if x.op == node.op == "conv")
        return len(self.members) < _MOST_NODES and all(
            row_count(x) == row_count(node) for x in others
        )


def in_bands(graph: Graph, band_bytes: int) -> Graph:
    """A band of a chain's largest map has about that size. Smaller maps are left as they are."""
    if graph.probes or not all(is_fixed(node.shape) for node in graph.nodes):
        return graph
    if not any(_bytes(x) >= _FEWEST_BANDS * band_bytes for x in graph.nodes if x.op != "const"):
        return graph
    firsts = [group.first for group in fuse(graph, chains=True).values() if group.first]
    fused = {node for x in firsts for node in (x.anchor, *x.members) if node}
    chains = _chains(graph, fused, _FEWEST_BANDS * band_bytes)

    def banded(node: Node, new: Mapping[Node, Node]) -> Node | None:
        if node not in chains:
            return None
        members, rows = chains[node].members, row_count(node)
        largest = max(_bytes(x) for member in members for x in _maps(member, fused))
        height = ceil_div(rows, min(ceil_div(largest, band_bytes), _MOST_BANDS))
        height = round_up(height, _PATCH if rows >= 8 * _PATCH else 1)
        bands = _Bands(members, fused, new)
        tops = range(0, rows, height)
        parts = [bands.fetch(node, range(top, min(top + height, rows))) for top in tops]
        return ops.concat(parts, row_axis(node))

    return graph.rewrite(banded) if chains else graph


def _bytes(node: Node) -> int:
    """In float32, so that a model has the same chains in every precision."""
    return 4 * node.size


def _maps(node: Node, fused: Collection[Node]) -> list[Node]:
    """Those that it reads and writes. The wide one inside an `expand` kernel is never stored."""
    return [x for x in (node, *read_by_rows(node)) if x not in fused]


def _chains(graph: Graph, fused: Collection[Node], least_bytes: int) -> dict[Node, _Chain]:
    """Those of two layers or more, by their last nodes."""
    large: set[Node] = set()
    for node in filter(read_by_rows, graph.nodes):
        follows = node.op not in _LAYERS and not large.isdisjoint(node.args)
        if follows or any(_bytes(x) >= least_bytes for x in _maps(node, fused)):
            large.add(node)
    chain_of: dict[Node, _Chain] = {}
    for node in reversed(graph.nodes):
        if node not in large and node not in fused:
            continue
        first, *others = [
            chain_of.get(user) if node in read_by_rows(user) else None for user in graph.users[node]
        ] or [None]
        is_inner = node not in graph.outputs and all(x is first for x in others)
        if first and is_inner and read_by_rows(node) and first.takes(_layer_behind(graph, node)):
            chain_of[node] = first
        elif node.op not in (*VIEWS, "concat") and node not in fused:
            chain_of[node] = _Chain()
        else:
            continue
        chain_of[node].members.append(node)
    return {
        chain.members[0]: chain
        for chain in chain_of.values()
        if sum(x.op in _LAYERS and x not in fused for x in chain.members) > 1
    }


def _layer_behind(graph: Graph, node: Node) -> Node:
    """Whose epilogue it may be. A chain must not end between the two."""
    while node.op not in _LAYERS and node.args and graph.only_user(node.args[0]):
        node = node.args[0]
    return node


class _Bands:
    """Makes a chain's nodes for one band after another."""

    def __init__(
        self, members: Collection[Node], fused: Collection[Node], outside: Mapping[Node, Node]
    ) -> None:
        self._fused, self._outside = fused, outside
        self._made: dict[Node, list[tuple[range, Node]]] = {node: [] for node in members}

    def fetch(self, node: Node, rows: range | None) -> Node:
        axis = row_axis(node)
        if rows is None or node not in self._made:
            whole = self._outside.get(node, node)
            return whole if rows is None else ops.sliced(whole, axis, rows)
        made = self._made[node]
        if node in self._fused and not (made and made[-1][0] == rows):  # Or it would not fuse.
            made[:] = [(rows, band_of(node, rows, self.fetch))]
        if (done := made[-1][0].stop if made else 0) < rows.stop:
            new = range(done, round_up(rows.stop, whole_rows(node)))
            made.append((new, band_of(node, new, self.fetch)))
        parts = []
        for own, part in made:
            if shared := range(max(own.start, rows.start), min(own.stop, rows.stop)):
                within = range(shared.start - own.start, shared.stop - own.start)
                parts.append(ops.sliced(part, axis, within))
        return ops.concat(parts, axis)
