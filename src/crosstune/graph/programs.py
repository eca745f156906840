"""Writes a group's nodes as an elementwise program."""

from __future__ import annotations

import math

from crosstune.graph.fusion import Group
from crosstune.graph.nodes import Node
from crosstune.kernel.types import Step


def write_program(group: Group, first_input: int) -> tuple[tuple[Step, ...], list[Node]]:
    """The steps, and the nodes that they load as inputs numbered from `first_input`."""
    steps: list[Step] = []
    operands: list[Node] = []
    numbers: dict[Node, int] = {}

    def add(op: str, *args: int, value: float = 0, dtype: str = "float32") -> int:
        steps.append(Step(op, args, value, dtype))
        return len(steps) - 1

    def visit(node: Node) -> int:
        if node not in numbers:
            numbers[node] = write(node)
        return numbers[node]

    def write(node: Node) -> int:
        if node is group.anchor:
            return add("anchor")
        if (value := node.scalar) is not None:
            # One NaN object, so that kernels which hold it still compare equal.
            value = math.nan if math.isnan(value) else value if node.dtype != "bool" else int(value)
            return add("const", value=value, dtype=node.dtype)
        if node not in group.members:
            operands.append(node)
            return add("input", value=first_input + len(operands) - 1, dtype=node.dtype)
        args = [visit(arg) for arg in node.args]
        if node.op != "softmax":
            return add(node.op, *args, dtype=node.dtype)
        weights = add("exp", add("subtract", args[0], add("max", args[0])))
        scale = add("divide", add("const", value=1.0), add("sum", weights))
        return add("multiply", weights, scale)

    if group.members:
        visit(group.root)
    return tuple(steps), operands
