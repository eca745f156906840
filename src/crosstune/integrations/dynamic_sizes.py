"""The sizes that Dynamo lets vary, as the ranges of one tuned model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

Shape = Sequence[int]
Taken = tuple[int | range, ...]

_SMALLEST = 2  # Dynamo makes a graph of its own for 0 and for 1.
_USUAL_BATCH, _USUAL_LENGTH = 64, 512


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _symbol(size: Any) -> str | None:
    return str(size) if isinstance(size, torch.SymInt) and not str(size).isdigit() else None


def read_sizes_from_tensors(module: GraphModule) -> list[list[int]]:
    """Dynamo passes each such size as an argument, which would be built into the model.

    It gives the axes that vary, for each argument.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    shapes = [x.shape if torch.is_tensor(x := _example(node)) else () for node in inputs]
    varying = [[axis for axis, size in enumerate(shape) if _symbol(size)] for shape in shapes]
    homes = {
        _symbol(shape[axis]): (node, axis)
        for node, shape, axes in reversed(list(zip(inputs, shapes, varying, strict=True)))
        for axis in axes
    }
    for node in inputs:
        if node.users and (home := homes.get(_symbol(_example(node)))):
            with module.graph.inserting_after(inputs[-1]):
                node.replace_all_uses_with(module.graph.call_method("size", home))
    module.recompile()
    return varying


def ranges_around(shape: Sequence[int], axes: Sequence[int], is_generous: bool) -> Taken:
    """A wide range costs only a longer check, but a model may not work at the end of one."""

    def last(axis: int) -> int:
        usual = _USUAL_LENGTH if axis else _USUAL_BATCH
        return max(4 * shape[axis], usual) if is_generous else max(shape[axis], _SMALLEST + 1)

    return tuple(range(_SMALLEST, last(a) + 1) if a in axes else n for a, n in enumerate(shape))


def takes(taken: Sequence[Taken], examples: Sequence[Shape], shapes: Sequence[Shape]) -> bool:
    """`examples` are the shapes that the model was built on. Axes that were alike must stay so."""
    alike: dict[object, int] = {}
    for triple in zip(taken, examples, shapes, strict=False):
        for axis, (own, example, extent) in enumerate(zip(*triple, strict=True)):
            fits = extent in own if isinstance(own, range) else extent == own
            if not fits or alike.setdefault((axis, own, example), extent) != extent:
                return False
    return True


def includes(taken: Sequence[Taken], others: Sequence[Taken]) -> bool:
    """Whether each extent of one model's inputs has all the values that it has in another's."""
    pairs = (
        pair for shapes in zip(taken, others, strict=True) for pair in zip(*shapes, strict=True)
    )
    return all(_values(wide) >= _values(narrow) for wide, narrow in pairs)


def _values(extent: int | range) -> set[int]:
    return set(extent) if isinstance(extent, range) else {extent}
