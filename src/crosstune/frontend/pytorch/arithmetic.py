"""Lists the arithmetic that a trace does on its inputs, to tell whether two traces differ in it."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from crosstune.frontend.pytorch.programs import tensor_inputs

_COPIES = torch.ops.aten.clone.default, torch.ops.aten._unsafe_view.default


def arithmetic_of(program: ExportedProgram) -> list[Hashable]:
    """Returns each operator that computes floats from the inputs, with its weights and floats.

    Views, copies, and work on sizes, indices and masks are left out.
    """
    inputs, found = tensor_inputs(program), list[Hashable]()
    following: set[Node] = set()
    for node in program.graph.nodes:
        results = [x for x in tree_leaves(node.meta.get("val")) if torch.is_tensor(x)]
        if not results or (node.name not in inputs and following.isdisjoint(node.all_input_nodes)):
            continue
        following.add(node)
        only_moves = getattr(node.target, "is_view", False) or node.target in _COPIES
        if not only_moves and any(x.is_floating_point() for x in results):
            weights = (x.name for x in node.all_input_nodes if x.op == "placeholder")
            # A default of 0.0 is written out only if a later argument is given.
            floats = (x for x in tree_leaves((node.args, node.kwargs)) if type(x) is float and x)
            found.append((str(node.target), *(x for x in weights if x not in inputs), *floats))
    return found
