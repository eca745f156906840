"""Makes a graph's network in any mix of precisions."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from crosstune.graph import quantization
from crosstune.graph.attention import find_attention
from crosstune.graph.bands import in_bands
from crosstune.graph.byte_pairs import with_paired_bytes
from crosstune.graph.empty_results import with_empty_results_skipped
from crosstune.graph.integer import with_integer_layers
from crosstune.graph.lowering import lower
from crosstune.graph.network import Network
from crosstune.graph.nodes import Graph, Node, is_depthwise, is_float_product
from crosstune.graph.precision import Narrower, Precisions
from crosstune.graph.quantized_inputs import Sample
from crosstune.graph.row_merging import with_merged_rows
from crosstune.graph.simplify import simplify
from crosstune.kernel.dots import WIDENED, Dot, best_dot
from crosstune.records.types import Device

_WIDEST_GPU_HEAD = 256  # Of an attention that is one kernel, whose sums are in registers.


def ladder(device: Device, lowest: str) -> list[str]:
    """The precisions that the device's layers may have, from the lowest on.

    tf32 has float16's digits and float32's range, so it mends what either half type lacks.
    """
    if device.kind == "gpu":
        rungs = [lowest, "tf32"] * (device.has_tensor_cores and lowest not in ("float32", "int8"))
    else:
        rungs = {"int8": ["int8", "bfloat16"], "bfloat16": ["bfloat16"]}.get(lowest, [])
        rungs = rungs[:1] if device.assumed_speeds.bfloat16_is_slower else rungs
        rungs = [rung for rung in rungs if best_dot(rung, device.isa, device.extensions)]
    return list(dict.fromkeys([*rungs, "float32"]))


class Mixer:
    """A layer that may be narrowed has a number, which is the same in every mix."""

    def __init__(self, graph: Graph, device: Device, output_types: Sequence[str]) -> None:
        self._device, self._output_types, self._gpu = device, output_types, device.kind == "gpu"
        if any(node.op.endswith("quantize_linear") for node in graph.nodes):
            graph = with_integer_layers(graph, self._integer_dot)
        graph = simplify(graph)
        if not self._gpu:
            graph = find_attention(graph)
        elif device.has_tensor_cores:
            graph = find_attention(graph, _WIDEST_GPU_HEAD)
        numbers = {node: n for n, node in enumerate(filter(_may_narrow, graph.nodes))}

        def numbered(node: Node, new: Mapping[Node, Node]) -> Node | None:
            if node not in numbers:
                return None
            args = tuple(new[arg] for arg in node.args)
            return replace(node, args=args, attrs={**node.attrs, "layer": numbers[node]})

        self._graph, self._narrower = graph.rewrite(numbered), Narrower(device)
        self._layers = {x.attrs["layer"]: x for x in self._graph.nodes if "layer" in x.attrs}
        self.layers = sorted(self._layers)
        self._band_bytes = 0
        # By the probes of `probed`. None marks a tensor that is not always finite.
        self.samples: dict[str, Sample | None] = {}

    @property
    def _integer_dot(self) -> Dot:
        dot = best_dot("int8", self._device.isa, self._device.extensions)
        assert dot
        return dot

    @cached_property
    def _sources(self) -> dict[Node, str]:
        layers = filter(quantization.may_quantize, self._layers.values())
        return {x: str(n) for n, x in enumerate(dict.fromkeys(map(quantization.source_of, layers)))}

    def _lowered(self, graph: Graph) -> Network:
        graph = in_bands(graph, self._band_bytes) if self._band_bytes else graph
        return lower(graph, self._gpu, self._output_types)

    def in_bands_of(self, band_bytes: int) -> Mixer:
        """One that runs large maps in bands of about that size. With none, it is this one."""
        if self._gpu or in_bands(self._graph, band_bytes) is self._graph:
            return self
        twin = copy.copy(self)
        twin._band_bytes = band_bytes
        for name in ("plain", "_wide"):
            vars(twin).pop(name, None)
        return twin

    @cached_property
    def plain(self) -> Network:
        """With no layer narrowed."""
        return self._finished(self._wide)

    @cached_property
    def _wide(self) -> Network:
        return self._lowered(self._graph)

    def _finished(self, network: Network) -> Network:
        is_narrow = any(kernel.precision != "float32" for kernel in network.kernels)
        if is_narrow and not self._gpu:
            network = with_paired_bytes(with_merged_rows(network, self._device))
        return with_empty_results_skipped(network)

    def probed(self) -> Network:
        """`plain`, with a probe on each tensor that int8 can use `samples` of."""
        probes = {name: node for node, name in self._sources.items()}
        return with_empty_results_skipped(self._lowered(Graph(self._graph.outputs, probes)))

    def uniform(self, lowest: str) -> Network:
        return self(dict.fromkeys(self.layers, ladder(self._device, lowest)[0]))

    def __call__(self, precisions: Precisions) -> Network:
        """A layer that cannot be in int8, such as an attention, takes the next precision up."""
        if not (wanted := [self._layers[n] for n, x in precisions.items() if x == "int8"]):
            return self._finished(self._narrower(self._wide, precisions))
        found = {x: self.samples[name] for x, name in self._sources.items() if name in self.samples}
        samples = {x: sample for x, sample in found.items() if sample}
        infinite = found.keys() - samples.keys()
        able = (x for x in wanted if quantization.may_quantize(x))
        layers = dict.fromkeys(x for x in able if quantization.source_of(x) not in infinite)
        graph = quantization.quantized(self._graph, samples, layers, self._integer_dot is WIDENED)
        network = self._lowered(with_integer_layers(graph, self._integer_dot))
        above = ladder(self._device, "int8")[1]
        rest = {n: x for n, x in precisions.items() if self._layers[n] not in layers}
        rest = {n: above if x == "int8" else x for n, x in rest.items()}
        return self._finished(self._narrower(network, rest))


def _may_narrow(node: Node) -> bool:
    is_layer = node.op == "attention" or (is_float_product(node) and not is_depthwise(node))
    return is_layer and "exact" not in node.attrs
