"""Parts a graph from Dynamo into its work on tensors and its work on Python's numbers.

    arguments -> before -> tensors -> after -> outputs

Only `tensors` is tuned. The other two run in Python at every call, so no number goes stale.
`tensors` gives only tensors with memory of their own. An output that is a view is taken in `after`,
by PyTorch, so it shares its memory with whatever it does in eager mode.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from crosstune.errors import ModelError
from crosstune.integrations.graph_watch import Observed, observe
from crosstune.integrations.memory_order import Order

Forward = Callable[..., Sequence[Any]]

_NUMBERS = bool, int, float, torch.Size
_READ_SHAPES = frozenset(("size", "getattr", "numel", "dim"))
# Beside a float32 tensor, these treat a number and a float32 tensor with no axes alike.
_TAKE_TENSORS = frozenset(
    (
        *("add", "iadd", "sub", "isub", "mul", "imul", "div", "truediv", "itruediv", "pow"),
        *("lt", "le", "gt", "ge", "eq", "ne", "where", "masked_fill"),
        *("clamp", "clip", "clamp_min", "clamp_max"),
    )
)


@dataclass(frozen=True)
class SplitGraph:
    # From the arguments: those that are tensors, the numbers that `tensors` takes as float32
    # tensors, and the numbers that have to be built into it.
    before: Callable[..., tuple[Sequence[torch.Tensor], Sequence[float], Sequence[Any]]]
    tensors: Forward  # From all of those, in that order. It may change the tensors in `changed`.
    after: Forward  # From the arguments, and then the results of `tensors`.
    changed: Sequence[int]  # Places among the tensors. Their new values are the last results.
    devices: Sequence[torch.device]  # Where each result belongs.
    orders: Sequence[Order]  # How each result's axes lie in memory in eager mode.


def split_graph(module: GraphModule, arguments: Sequence[Any]) -> SplitGraph:
    """Runs the graph once, on copies. Raises ModelError if no split would do what it does."""
    seen, nodes = observe(module, arguments), list(module.graph.nodes)
    types, inputs, output = seen.types, [n for n in nodes if n.op == "placeholder"], nodes[-1]
    early = _early(nodes, types)
    late = _late(nodes, types)
    work = [n for n in nodes[:-1] if n.op != "placeholder" and n not in early | late]
    # A number or a view that the work needs too is in both parts.
    while True:
        read = {seen.first(x) for n in late for x in n.all_input_nodes}
        results = [n for n in work if n in read and n not in late]
        if not (shared := [n for n in results if types[n] in _NUMBERS or n in seen.views]):
            break
        late.update(shared)
    changed = [n for n in inputs if n in seen.written]
    _require_separable(seen, late, [*results, *changed])

    uses = [(x, n) for n in work for x in n.all_input_nodes if x in early]
    flexible = {n for _, n in uses if _takes_tensors(n, types, early)}
    fed = list(dict.fromkeys(x for x, n in uses if n in flexible))
    fixed = list(dict.fromkeys(x for x, n in uses if n not in flexible))
    tensors = [n for n in inputs if n not in early and not {*n.users}.isdisjoint(work)]
    around = [n for n in nodes[:-1] if n.op != "placeholder" and n in early | late]
    return SplitGraph(
        _part(module, inputs, [n for n in around if n in early], (tensors, fed, fixed), seen),
        _tensor_part(module, (tensors, fed, fixed), work, flexible, [*results, *changed]),
        _part(module, [*inputs, *results], around, output.args[0], seen),
        list(map(tensors.index, changed)),
        [seen.devices[node] for node in (*results, *changed)],
        [seen.orders[node] for node in (*results, *changed)],
    )


def _require_separable(seen: Observed, late: Collection[Node], results: Sequence[Node]) -> None:
    """The `late` nodes run when all of the work is done, and see only what that leaves."""
    if not all(node in seen.orders for node in results):
        raise ModelError("It gives or changes a value that is no tensor without gaps.")
    for node in late:
        for tensor in map(seen.first, node.all_input_nodes):
            if tensor in seen.reshaped:
                raise ModelError("It changes the shape of a result in place.")
            reads_values = seen.types[node] in _NUMBERS and _name(node) not in _READ_SHAPES
            if reads_values and seen.owners.get(tensor) in seen.written:
                raise ModelError("It reads a number from a tensor that it changes.")


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _early(nodes: Sequence[Node], types: dict[Node, Any]) -> set[Node]:
    """The numbers that follow from the arguments' numbers alone."""
    found: set[Node] = set()
    for node in nodes:
        if types[node] not in _NUMBERS:
            continue
        # Dynamo hands over a float that varies as a float64 tensor, and reads it at once.
        unwraps = _name(node) == "item" and all(
            x.op == "placeholder" and types[x] == torch.float64 for x in node.all_input_nodes
        )
        if unwraps or found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def _late(nodes: Sequence[Node], types: dict[Node, Any]) -> set[Node]:
    """The output, and the work on numbers that leads to nothing else."""
    found = {nodes[-1]}
    for node in reversed(nodes[:-1]):
        # Dynamo returns a float as a float64 tensor, too.
        wraps = node.target is torch.scalar_tensor and types[node] == torch.float64
        is_passed_on = bool(node.users) and found.issuperset(node.users)
        if _name(node).startswith("_assert_scalar") or (
            is_passed_on and (wraps or types[node] in _NUMBERS)
        ):
            found.add(node)
    return found


def _takes_tensors(node: Node, types: dict[Node, Any], early: Collection[Node]) -> bool:
    is_torchs = node.op == "call_method" or any(
        node.target is getattr(home, _name(node), None) for home in (operator, torch)
    )
    kinds = {types[x] for x in node.all_input_nodes if x not in early} - {torch.bool}
    return (
        is_torchs
        and _name(node) in _TAKE_TENSORS
        and not (_name(node).startswith("i") and node.args[0] in early)  # It would be changed.
        and kinds == {torch.float32}
        and not {"alpha", "rounding_mode"} & node.kwargs.keys()
        and all(types[x] is not bool for x in node.all_input_nodes)
    )


def _placeholders(graph: Graph, nodes: Sequence[Node], prefix: str) -> dict[Node, Node]:
    return {node: graph.placeholder(f"{prefix}{n}") for n, node in enumerate(nodes)}


def _part(
    module: GraphModule, inputs: Sequence[Node], nodes: Sequence[Node], outputs: Any, seen: Observed
) -> Any:
    graph = Graph()
    copies = _placeholders(graph, inputs, "argument")
    for node in nodes:
        copies[node] = graph.node_copy(node, lambda x: copies[seen.first(x)])
    graph.output(map_arg(outputs, lambda x: copies[seen.first(x)]))
    return GraphModule(module, graph).forward


def _tensor_part(
    module: GraphModule,
    inputs: tuple[Sequence[Node], Sequence[Node], Sequence[Node]],
    nodes: Sequence[Node],
    flexible: Collection[Node],
    results: Sequence[Node],
) -> Any:
    graph = Graph()
    copies = _placeholders(graph, inputs[0], "tensor")
    fed = _placeholders(graph, inputs[1], "fed")
    copies |= _placeholders(graph, inputs[2], "fixed")

    def as_tensor(value: Any) -> Any:
        if type(value) not in (int, float):
            return value
        return graph.call_function(torch.scalar_tensor, (value,), {"dtype": torch.float32})

    for node in nodes:
        known = copies | fed if node in flexible else copies
        copies[node] = copy = graph.node_copy(node, known.__getitem__)
        if node in flexible and _name(node) in ("clamp", "clip"):  # Its bounds have to be alike.
            with graph.inserting_before(copy):
                copy.args = tuple(map(as_tensor, copy.args))
                copy.kwargs = {name: as_tensor(x) for name, x in copy.kwargs.items()}
    graph.output(tuple(copies[node] for node in results))
    return GraphModule(module, graph).forward
