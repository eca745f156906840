"""Writes some of a model's nodes as an ONNX model of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

from crosstune.frontend.exact_sums import keep_sums_exact
from crosstune.frontend.skeleton import INLINE_BYTES, read_skeleton
from crosstune.frontend.source import Source
from crosstune.frontend.walks import nodes_behind, reads
from crosstune.frontend.weights import stored_bytes, stored_tensors
from crosstune.runtime.artifact import GRAPH, GRAPH_DATA
from crosstune.runtime.parts import GraphRunner

Types = Mapping[str, onnx.TypeProto]


class GraphFile(NamedTuple):
    folder: Path
    inputs: list[str]
    outputs: list[str]

    @property
    def path(self) -> Path:
        return self.folder / GRAPH

    def runner(self, threads: int, is_alone: bool) -> GraphRunner:
        data = self.folder / GRAPH_DATA
        return GraphRunner(self.path.read_bytes, data.read_bytes, threads, is_alone)


class WholeGraph:
    """A model's skeleton, and the nodes that its outputs need. Those are known by their numbers."""

    def __init__(self, source: Source) -> None:
        self.source, self.model = source, read_skeleton(source.path, source.name)
        self.nodes, _ = nodes_behind(self.model.graph, source.output_names)
        self.reads = [reads(node) for node in self.nodes]
        self.makers = {x: n for n, node in enumerate(self.nodes) for x in node.output if x}

    def behind(self, outputs: Sequence[str], given: Mapping[str, object]) -> list[int]:
        """The nodes that lead to these values from the `given` ones."""
        found, pending = set(), list(outputs)
        while pending:
            number = None if (name := pending.pop()) in given else self.makers.get(name)
            if number is not None and number not in found:
                found.add(number)
                pending += self.reads[number]
        return sorted(found)

    def write(
        self,
        folder: Path,
        outputs: Sequence[str],
        given: Types,
        output_types: Types | None = None,
        numbered: bool = False,
    ) -> GraphFile:
        """It starts from those of the inputs and the `given` values that it needs.

        If it is `numbered`, each node's name is its number.
        """
        old, fed = self.model.graph, {x.name for x in self.source.inputs}
        numbers = self.behind(outputs, given)
        needed = {*outputs, *(name for number in numbers for name in self.reads[number])}
        declared = {x.name: x for x in (*old.value_info, *old.output, *old.input)}
        made = {name for number in numbers for name in self.nodes[number].output}
        inputs = [declared[x.name] for x in self.source.inputs if x.name in needed]
        inputs += [
            onnx.ValueInfoProto(name=name, type=kind)
            for name, kind in given.items()
            if name in needed and name not in fed and name not in made
        ]
        types, ends = output_types or {}, self.source.output_names
        graph = onnx.helper.make_graph(
            [self.nodes[number] for number in numbers],
            old.name or "part",
            inputs,
            [
                declared[x] if x in ends else onnx.ValueInfoProto(name=x, type=types.get(x))
                for x in outputs
            ],
            [x for x in old.initializer if x.name in needed and x.name not in fed],
            value_info=[x for x in old.value_info if x.name in made],
            sparse_initializer=[x for x in old.sparse_initializer if x.values.name in needed],
        )
        for number, node in zip(numbers, graph.node, strict=True) if numbered else ():
            node.name = f"#{number}"
        folder.mkdir(exist_ok=True)
        self._move_weights(graph, folder / GRAPH_DATA)
        model = onnx.ModelProto(
            ir_version=max(self.model.ir_version, 4),  # Before 4, every weight is an input too.
            opset_import=self.model.opset_import,
            functions=self.model.functions,
            graph=graph,
        )
        keep_sums_exact(model)
        (folder / GRAPH).write_bytes(model.SerializeToString())
        return GraphFile(folder, [x.name for x in inputs], list(outputs))

    def _move_weights(self, graph: onnx.GraphProto, path: Path) -> None:
        """Large initializers go to that file, and all other tensors into the graph."""
        count = len(graph.initializer)
        with path.open("wb") as file:
            for number, tensor in enumerate(stored_tensors(graph)):
                if tensor.data_location != onnx.TensorProto.EXTERNAL:
                    continue
                content = stored_bytes(tensor, self.source.path.parent)
                del tensor.external_data[:]
                if number >= count or len(content) <= INLINE_BYTES:
                    tensor.raw_data, tensor.data_location = content, onnx.TensorProto.DEFAULT
                    continue
                place = {"location": path.name, "offset": file.tell(), "length": len(content)}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(content + bytes(-len(content) % 64))
