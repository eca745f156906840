"""Makes a language model's network in any mix of precisions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from crosstune.arrays import Array
from crosstune.graph import ops
from crosstune.graph.decoder.matrices import Matrix, Packed, packed
from crosstune.graph.empty_results import with_empty_results_skipped
from crosstune.graph.lowering import lower
from crosstune.graph.network import Network
from crosstune.graph.nodes import Graph, Node
from crosstune.kernel.decoding import normalised
from crosstune.records.types import Device

LADDER = "int4", "int8", "bfloat16", "float32"

_DEPTHS = 3  # Like layers are in so many groups, from the first to the last.

_Weights = tuple[Matrix, ...]


class DecoderMixer:
    """The layers that are not quantised yet are in numbered groups, each of one precision."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self._graph, self._device = graph, device
        layers = [node for node in graph.nodes if "matrices" in node.attrs]
        self._tables = {node.attrs["matrices"] for node in layers if node.op == "embedding"}
        self._dense = [node for node in layers if node.op == "dense"]
        alike: dict[object, list[_Weights]] = {}
        for own in dict.fromkeys(node.attrs["matrices"] for node in layers):
            if own[0].precision == "float32":
                alike.setdefault((own[0].shape, len(own), own in self._tables), []).append(own)
        parts = (np.array_split(range(len(x)), min(len(x), _DEPTHS)) for x in alike.values())
        self._groups = [
            [own[n] for n in part]
            for own, split in zip(alike.values(), parts, strict=True)
            for part in split
        ]
        self.groups = range(len(self._groups))
        self.flops = sum(
            2 * x.blocks.numbers.size for n in self._dense for x in n.attrs["matrices"]
        )
        self._power: dict[_Weights, Array] = {}
        self._packed: dict[tuple[_Weights, str], Packed] = {}

    def weights_read(self, group: int) -> int:
        """For each token. Of a table that is only looked up, that is next to none."""
        read = {node.attrs["matrices"] for node in self._dense}
        return sum(x.blocks.numbers.size for own in self._groups[group] if own in read for x in own)

    def calibrate(self, runs: Iterable[Mapping[str, Array]]) -> None:
        """Each has the probes of a network that was `probed`."""
        totals: dict[_Weights, Array] = {}
        for probes in runs:
            for name, x in probes.items():
                attrs = self._dense[int(name)].attrs
                x = normalised(x, attrs["epsilon"]) if "epsilon" in attrs else x
                power = np.mean(np.square(x * attrs.get("gains", 1)), 0)
                totals[attrs["matrices"]] = totals.get(attrs["matrices"], 0) + power
        self._power = {own: x for own, x in totals.items() if np.isfinite(x).all()}
        self._packed.clear()

    def __call__(self, precisions: Mapping[int, str], probed: bool = False) -> Network:
        """`precisions` has every group's."""
        wanted = {own: precisions[n] for n, group in enumerate(self._groups) for own in group}

        def rule(node: Node, new: Mapping[Node, Node]) -> Node | None:
            if not (own := node.attrs.get("matrices")):
                return None
            if (key := (own, wanted.get(own, ""))) not in self._packed:
                power, is_table = self._power.get(own), own in self._tables
                self._packed[key] = packed(own, key[1], self._device, power, is_table)
            (form, data, gains), x = self._packed[key], new[node.args[0]]
            weights = constants.setdefault(own, ops.const(data))
            if node.op == "embedding":
                attrs = form.attrs | {"tokens": own[0].shape[0]}
                return replace(node, args=(weights, x), attrs=attrs)
            fused = {
                name: node.attrs[name] for name in ("epsilon", "prologue") if name in node.attrs
            }
            args = x, weights, ops.const(gains * node.attrs.get("gains", 1), "float32")
            return replace(node, args=args, attrs=form.attrs | fused)

        constants: dict[_Weights, Node] = {}
        probes = {str(n): node.args[0] for n, node in enumerate(self._dense) if probed}
        graph = Graph(self._graph.outputs, probes).rewrite(rule)
        return with_empty_results_skipped(lower(graph, False, ["float32"]))
