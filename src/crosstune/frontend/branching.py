"""Joins a model's exports for several regions of its ranges into one ONNX file.

The exports' nodes are aligned as a diff aligns lines. Those that all have in common are written
once, so they can be compiled and share their weights. Where such a node or an output needs a value
that the regions compute differently, an `If` on the inputs' sizes runs one region's nodes for it.
"""

from __future__ import annotations

import difflib
import hashlib
import itertools
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from crosstune.arrays import Array
from crosstune.frontend.regions import RegionMap
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.walks import reads, subgraphs
from crosstune.frontend.weights import load_tensor


class Export:
    """One region's graph. Each weight is named by its content, so that regions can share it."""

    def __init__(self, path: Path) -> None:
        self.model = read_skeleton(path, path.name)
        self.graph = graph = self.model.graph
        self.weights = {x.name: _content_name(x, path.parent) for x in graph.initializer}
        self.makers = {name: n for n, node in enumerate(graph.node) for name in node.output}
        values = *graph.input, *graph.value_info, *graph.output
        self._types = {x.name: x.type for x in values}

    @property
    def output_types(self) -> list[int]:
        return [x.type.tensor_type.elem_type for x in self.graph.output]

    def kind_of(self, name: str) -> Hashable:
        """Returns what two regions' values must agree in, for one node to read either."""
        if name in self.weights or not name:
            return self.weights.get(name)
        if name not in self._types or not self._types[name].HasField("tensor_type"):
            return object()
        tensor = self._types[name].tensor_type
        return tensor.elem_type, len(tensor.shape.dim)

    def signatures(self) -> list[Hashable]:
        """Returns a key for each node, which is the same for nodes that can be written as one."""
        return [
            (
                (node.domain, node.op_type),
                tuple(sorted(x.SerializeToString() for x in node.attribute)),
                tuple(map(self.kind_of, node.input)),
                tuple(map(bool, node.output)),
                any(subgraphs(node)) and object(),  # It reads more than its inputs.
            )
            for node in self.graph.node
        ]


def _content_name(tensor: onnx.TensorProto, folder: Path) -> str:
    value = load_tensor(tensor, folder)
    digest = hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes())
    return f"weight_{digest.hexdigest()[:24]}"


def joined(exports: Sequence[Export], regions: RegionMap) -> onnx.ModelProto:
    """Returns a model that does, at each size, what the map's export for that size does.

    It refers to the exports' files for its weights, so it has to be saved in their folder.
    """
    first, writer = exports[0], _Writer(exports)
    for numbers in _common_nodes(exports):
        writer.add_common(numbers)
    outputs = []
    for values in zip(*(x.graph.output for x in exports), strict=True):
        result = writer.shared([x.name for x in values])
        if values[0].name != result:
            writer.nodes.append(helper.make_node("Identity", [result], [values[0].name]))
        outputs.append(onnx.ValueInfoProto(name=values[0].name, type=values[0].type))
        outputs[-1].type.tensor_type.ClearField("shape")
    names = [x.name for x in first.graph.input]
    nodes = _region_nodes(regions, names, len(exports)) if len(exports) > 1 else []
    nodes += writer.nodes
    weights = {}
    for export in exports:
        for tensor in export.graph.initializer:
            weights[export.weights[tensor.name]] = copy = onnx.TensorProto()
            copy.CopyFrom(tensor)
            copy.name = export.weights[tensor.name]
    graph = helper.make_graph(nodes, "regions", first.graph.input, outputs, list(weights.values()))
    opsets = {x.domain: x for export in exports for x in export.model.opset_import}
    return helper.make_model(
        graph, opset_imports=list(opsets.values()), ir_version=first.model.ir_version
    )


def are_same(first: Export, second: Export) -> bool:
    """Whether they compute the same, node for node."""
    if first.signatures() != second.signatures():
        return False
    writer = _Writer([first, second])
    for number in range(len(first.graph.node)):
        writer.add_common([number, number])
    for values in zip(first.graph.output, second.graph.output, strict=True):
        writer.shared([x.name for x in values])
    return len(writer.nodes) == len(first.graph.node)


def _common_nodes(exports: Sequence[Export]) -> list[list[int]]:
    """Returns, for each node that all exports have, its number in each of them."""
    signatures = exports[0].signatures()
    common = [[number] for number in range(len(signatures))]
    for export in exports[1:]:
        so_far = [signatures[numbers[0]] for numbers in common]
        matcher = difflib.SequenceMatcher(None, so_far, export.signatures(), autojunk=False)
        blocks = matcher.get_matching_blocks()
        common = [[*common[a + n], b + n] for a, b, size in blocks for n in range(size)]
    return common


class _Writer:
    def __init__(self, exports: Sequence[Export]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._exports = exports
        self._counter = itertools.count()
        self._choices: dict[tuple[str, ...], str] = {}
        # For each region, the names that its values have in the joined graph, outside any branch.
        self._names: list[dict[str, str]] = [
            {"": "", **x.weights, **{value.name: value.name for value in x.graph.input}}
            for x in exports
        ]

    def add_common(self, numbers: Sequence[int]) -> None:
        nodes = [x.graph.node[n] for x, n in zip(self._exports, numbers, strict=True)]
        inputs = [self.shared(names) for names in zip(*(x.input for x in nodes), strict=True)]
        outputs = [name and f"{name}/{next(self._counter)}" for name in nodes[0].output]
        for names, node in zip(self._names, nodes, strict=True):
            names.update(zip(node.output, outputs, strict=True))
        self.nodes.append(helper.make_node(nodes[0].op_type, inputs, outputs, nodes[0].name))
        self.nodes[-1].domain = nodes[0].domain
        self.nodes[-1].attribute.extend(nodes[0].attribute)

    def shared(self, values: Sequence[str]) -> str:
        """Returns the name of a value that is `values[n]` in region n."""
        known = [names.get(x) for names, x in zip(self._names, values, strict=True)]
        if len(set(known)) == 1 and known[0] is not None:
            return known[0]
        if (key := tuple(values)) not in self._choices:
            branches = [self._branch(region, x) for region, x in enumerate(values)]
            self.nodes.append(self._choice(branches, 0))
            self._choices[key] = self.nodes[-1].output[0]
            for names, value in zip(self._names, values, strict=True):
                names.setdefault(value, self._choices[key])
        return self._choices[key]

    def _choice(self, branches: Sequence[onnx.GraphProto], region: int) -> onnx.NodeProto:
        """Returns an `If` that chooses among the branches from this region's on."""
        others = branches[-1]
        if region + 2 < len(branches):
            others = _graph([self._choice(branches, region + 1)])
        name = f"by_size/{next(self._counter)}"
        sides = {"then_branch": branches[region], "else_branch": others}
        return helper.make_node("If", [f"region/is{region}"], [name], name, **sides)

    def _branch(self, region: int, value: str) -> onnx.GraphProto:
        """Returns a graph that computes one region's value from what is known outside."""
        export, known = self._exports[region], self._names[region]
        numbers, pending = set(), [value]
        while pending:
            if (name := pending.pop()) not in known and export.makers[name] not in numbers:
                numbers.add(export.makers[name])
                pending += reads(export.graph.node[export.makers[name]])
        nodes = [export.graph.node[number] for number in sorted(numbers)]
        suffix = f"/{next(self._counter)}"
        remade = {name for node in nodes for name in node.output if name}
        outside = {name: new for name, new in known.items() if name not in remade}
        branch = _graph([*nodes, helper.make_node("Identity", [value], ["by_size/result"])])
        _rename(branch, outside, suffix)
        return branch


def _graph(nodes: Sequence[onnx.NodeProto]) -> onnx.GraphProto:
    return helper.make_graph(nodes, "region", [], [onnx.ValueInfoProto(name=nodes[-1].output[0])])


def _rename(graph: onnx.GraphProto, outside: Mapping[str, str], suffix: str) -> None:
    """Values from outside get their new names, and all others get the suffix."""
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = outside.get(value.name, value.name + suffix)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [outside.get(name, name + suffix) for name in names]
        for inner in subgraphs(node):
            _rename(inner, outside, suffix)


def _region_nodes(regions: RegionMap, inputs: Sequence[str], count: int) -> list[onnx.NodeProto]:
    """Returns nodes that look the inputs' sizes up in the map, and give `region/isN` for each N."""
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *operands: str, **attributes: onnx.TensorProto) -> str:
        name = f"region/{len(nodes)}"
        nodes.append(helper.make_node(operator, operands, [name], name, **attributes))
        return name

    def constant(value: int | Array) -> str:
        return add("Constant", value=numpy_helper.from_array(np.asarray(value, np.int64)))

    ranges, region = regions.ranges, constant(regions.table)
    for name, values, classes in zip(ranges.names, ranges.values, regions.classes, strict=True):
        owner, dims = next(x for x in zip(inputs, ranges.dims, strict=True) if name in x[1])
        extent = add("Gather", add("Shape", owner), constant(dims.index(name)))
        place = add("Div", add("Sub", extent, constant(values.start)), constant(values.step))
        region = add("Gather", region, add("Gather", constant(classes), place))
    for number in range(count - 1):
        nodes.append(helper.make_node("Equal", [region, constant(number)], [f"region/is{number}"]))
    return nodes
