"""Finds the first node of a model that comes out wrong, by bisection."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx

from crosstune.arrays import Array
from crosstune.check.cases import Case
from crosstune.check.reference import Expected, open_part, part_of
from crosstune.check.verdict import judge
from crosstune.errors import MismatchError
from crosstune.frontend.source import Source


def first_wrong_node(
    source: Source, case: Case, run: Callable[[Source], Sequence[Array]]
) -> onnx.NodeProto | None:
    """`case` is one that fails. `run` builds a part of the model, and runs it on that case.

    A part ends after some node, and gives every value that a later one would read. Its kernels are
    mostly the whole model's own, so a fault inside a fused kernel shows at that kernel's last node.
    """
    varying, nodes = {spec.name for spec in source.inputs if spec.fixed is None}, []
    for node in part_of(source).graph.node:
        if varying.intersection(node.input):
            varying.update(node.output)
            nodes.append(node)

    def is_wrong(last: int) -> bool:
        later = {name for node in nodes[last + 1 :] for name in node.input} | {*source.output_names}
        made = (name for node in nodes[: last + 1] for name in node.output if name)
        part = replace(source, output_names=tuple(name for name in made if name in later))
        outputs = open_part(part, part_of(part), case.expected.by)(case.inputs)
        try:
            judge(part, case._replace(expected=Expected(outputs, case.expected.by)), run(part))
        except MismatchError:
            return True
        return False

    return nodes[bisect.bisect_left(range(len(nodes) - 1), True, key=is_wrong)] if nodes else None
